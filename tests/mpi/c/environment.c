/* Info objects, error handlers and codes, and the library's life. The arguments name the unsupported functions. */
#define _GNU_SOURCE
#include "check.h"

#include <dlfcn.h>

static char text[MPI_MAX_LIBRARY_VERSION_STRING];
static int length, flag;

static void info_objects_keep_their_order(void) {
    MPI_Info info, copy;
    MPI_Info_create(&info);
    MPI_Info_set(info, "zebra", "1");
    MPI_Info_set(info, "ant", "22");
    MPI_Info_set(info, "zebra", "33333");
    MPI_Info_dup(info, &copy);
    MPI_Info_delete(info, "ant");
    MPI_Info_get_valuelen(info, "ant", &length, &flag);
    CHECK(!flag);
    MPI_Info_get_nthkey(copy, 1, text);
    CHECK(!strcmp(text, "ant"));
    length = 3;
    MPI_Info_get_string(copy, "zebra", &length, text, &flag);
    CHECK(flag && length == 6 && !strcmp(text, "33"));
    MPI_Info_get(copy, "zebra", 3, text, &flag);
    CHECK(!strcmp(text, "333"));
    MPI_Info_free(&info);
    MPI_Info_free(&copy);
}

static int heard;
static MPI_Comm heard_on;

static void listen(MPI_Comm *comm, int *code, ...) {
    heard_on = *comm;
    MPI_Error_class(*code, &heard);
}

static void handlers_are_inherited_and_outlive_their_handle(void) {
    MPI_Errhandler handler, found;
    MPI_Comm child;
    MPI_Win win;
    MPI_Comm_create_errhandler(listen, &handler);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
    MPI_Comm_dup(MPI_COMM_WORLD, &child);
    MPI_Comm_get_errhandler(child, &found);
    CHECK(found == handler);
    MPI_Win_create_dynamic(MPI_INFO_NULL, child, &win);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    REFUSED(MPI_ERR_ERRHANDLER, "window", MPI_Win_set_errhandler(win, handler));
    MPI_Win_free(&win);
    MPI_Errhandler once_too_often = handler;
    CHECK(MPI_Errhandler_free(&found) == MPI_SUCCESS && MPI_Errhandler_free(&handler) == MPI_SUCCESS);
    REFUSED(MPI_ERR_ERRHANDLER, "freed", MPI_Errhandler_free(&once_too_often));

    MPI_Type_size(MPI_DATATYPE_NULL, &length);
    CHECK(heard == MPI_ERR_TYPE && heard_on == MPI_COMM_WORLD);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    REFUSED(MPI_ERR_COUNT, "MPI_Send: ", MPI_Send(text, -1, MPI_CHAR, 0, 0, child));
    CHECK(heard == MPI_ERR_COUNT && heard_on == child);
    CHECK(MPI_Comm_call_errhandler(child, MPI_ERR_IO) == MPI_SUCCESS && heard == MPI_ERR_IO);
    MPI_Comm_free(&child);
}

static void codes_keep_their_class_for_ever(void) {
    int class, code, *last, old = MPI_Type_size(MPI_DATATYPE_NULL, &length);
    for (int i = 0; i < 1000; i++) {
        code = MPI_Barrier(MPI_COMM_NULL);
        CHECK(code > MPI_SUCCESS && code <= MPI_ERR_LASTCODE);
        REFUSED(MPI_ERR_COMM, "MPI_Barrier", code);
    }
    REFUSED(MPI_ERR_TYPE, "MPI_ERR_TYPE", old);

    MPI_Add_error_class(&class);
    MPI_Add_error_code(class, &code);
    MPI_Add_error_string(code, "out of tea");
    REFUSED(class, "out of tea", code);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_LASTUSEDCODE, &last, &flag);
    CHECK(class > MPI_ERR_LASTCODE && *last == class);
    REFUSED(MPI_ERR_ARG, "MPI_Remove_error_code", MPI_Remove_error_class(class));
    CHECK(!MPI_Remove_error_string(code) && !MPI_Remove_error_code(code) && !MPI_Remove_error_class(class));
    REFUSED(MPI_ERR_ARG, "not an error code", MPI_Error_class(code, &class));
}

static void is_unsupported(const char *name) {
    typedef int Function(long, long, long, long, long, long, long, long, long, long, long, long, long, long);
    Function *function = (Function *)dlsym(RTLD_DEFAULT, name);
    variant = name;
    CHECK(function);
    REFUSED(MPI_ERR_UNSUPPORTED_OPERATION, name, function(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0));
}

static int at_finalize(MPI_Comm comm, int key, void *value, void *extra) {
    MPI_Finalized(&flag);
    CHECK(!flag);
    return MPI_Allreduce(MPI_IN_PLACE, value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    int key, major, minor, finalizing = 1;
    long *memory;
    MPI_Initialized(&flag);
    MPI_Get_library_version(text, &length);
    MPI_Abi_get_version(&major, &minor);
    CHECK(!flag && !strncmp(text, "Farside ", 8) && length == (int)strlen(text));
#ifdef MPI_ABI_VERSION
    CHECK(major == 1 && minor == 0);
#else
    CHECK(major == -1 && minor == -1);
#endif
    info_objects_keep_their_order();

    begin();
    double start = MPI_Wtime();
    MPI_Is_thread_main(&flag);
    CHECK(flag && MPI_Wtick() > 0 && MPI_Wtick() < 0.01);
    MPI_Info_get(MPI_INFO_ENV, "maxprocs", 9, text, &flag);
    CHECK(flag && atoi(text) == size);
    MPI_Alloc_mem(sizeof *memory, MPI_INFO_NULL, &memory);
    *memory = 1;
    MPI_Free_mem(memory);
    handlers_are_inherited_and_outlive_their_handle();
    codes_keep_their_class_for_ever();
    REFUSED(MPI_ERR_BASE, "", MPI_Free_mem(text));
    REFUSED(MPI_ERR_OTHER, "only once", MPI_Init(NULL, NULL));
    CHECK(argc > 1 && MPI_Wtime() > start);
    for (int i = 1; i < argc; i++) is_unsupported(argv[i]);

    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, at_finalize, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, &finalizing);
    end();
    MPI_Finalized(&flag);
    return !(flag && finalizing == size);
}

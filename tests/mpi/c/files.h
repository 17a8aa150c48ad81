/* What the tests of files share. Each works in the folder that its first argument names. */
#include "check.h"
#include <unistd.h>

#define OK(call) REFUSED(MPI_SUCCESS, "", call)
#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
enum { SCRATCH = MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE };

static inline void begin_in(const char *folder) {
    CHECK(chdir(folder) == 0);
    begin();
}

static inline MPI_File opened(const char *name, int mode) {
    MPI_File file;
    OK(MPI_File_open(WORLD, name, mode, MPI_INFO_NULL, &file));
    return file;
}

static inline void hint(MPI_File file, const char *key, const char *value) {
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, key, value);
    OK(MPI_File_set_info(file, info));
    MPI_Info_free(&info);
}

/* The ranks' blocks of `length` ints take turns, in a cycle of `places` blocks. */
static inline void interleave(MPI_File file, int length, int places) {
    MPI_Datatype type;
    MPI_Type_create_subarray(1, &(int){length * places}, &length, &(int){length * rank}, MPI_ORDER_C, MPI_INT, &type);
    OK(MPI_File_set_view(file, 0, MPI_INT, committed(type), "native", MPI_INFO_NULL));
    MPI_Type_free(&type);
}

static inline void view_ints(MPI_File file) {
    OK(MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL));
}

static inline int count_of(MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

/* What a call such as MPI_File_get_size gives. */
static inline MPI_Offset ask(int (*call)(MPI_File, MPI_Offset *), MPI_File file) {
    MPI_Offset answer;
    OK(call(file, &answer));
    return answer;
}

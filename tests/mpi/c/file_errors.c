/* A mistake or a failure on a file gets its class, reaches the ranks that it concerns, and leaves none waiting. */
#include "files.h"
#include <dirent.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>

enum { N = 4096 };
static int data[N];

static int try_open(const char *name, int mode) {
    MPI_File file;
    int code = MPI_File_open(WORLD, name, mode, MPI_INFO_NULL, &file);
    CHECK(file == MPI_FILE_NULL);
    return code;
}

static void opening(void) {
    REFUSED(MPI_ERR_NO_SUCH_FILE, "missing", try_open("missing", MPI_MODE_RDONLY));
    REFUSED(MPI_ERR_NO_SUCH_FILE, "no/folder", try_open("no/folder", SCRATCH));
    REFUSED(MPI_ERR_NO_SUCH_FILE, next ? "cannot open" : "missing",
            try_open(next ? "/dev/null" : "missing", MPI_MODE_RDONLY));
    REFUSED(MPI_ERR_NO_SUCH_FILE, "delete", MPI_File_delete("missing", MPI_INFO_NULL));
    REFUSED(MPI_ERR_BAD_FILE, "directory", try_open(".", MPI_MODE_RDONLY));
    REFUSED(MPI_ERR_FILE_EXISTS, "exists", try_open("/dev/null", MPI_MODE_CREATE | MPI_MODE_EXCL | MPI_MODE_WRONLY));
    REFUSED(MPI_ERR_AMODE, "exactly one", try_open("new", MPI_MODE_RDONLY | MPI_MODE_RDWR));
    REFUSED(MPI_ERR_AMODE, "read-only", try_open("new", MPI_MODE_RDONLY | MPI_MODE_CREATE));
    REFUSED(MPI_ERR_AMODE, "sequential", try_open("new", MPI_MODE_RDWR | MPI_MODE_SEQUENTIAL));
    REFUSED(MPI_ERR_NOT_SAME, "access mode", try_open("new", rank ? MPI_MODE_RDWR : SCRATCH));
    CHECK(access("new", F_OK) != 0);
}

static void modes(void) {
    MPI_File file = opened("a:b", MPI_MODE_CREATE | MPI_MODE_EXCL | MPI_MODE_WRONLY);
    REFUSED(MPI_ERR_ACCESS, "only for writing", MPI_File_read_all(file, data, 1, MPI_INT, IGNORE));
    OK(MPI_File_preallocate(file, 100) || MPI_File_preallocate(file, 10) || MPI_File_close(&file));
    file = opened("a:b", MPI_MODE_RDONLY | MPI_MODE_APPEND);
    CHECK(ask(MPI_File_get_position, file) == 100 && ask(MPI_File_get_position_shared, file) == 100);
    REFUSED(MPI_ERR_READ_ONLY, "only for reading", MPI_File_write_ordered(file, data, 1, MPI_INT, IGNORE));
    REFUSED(MPI_ERR_READ_ONLY, "only for reading", MPI_File_set_size(file, 0));
    OK(MPI_File_close(&file));
    file = opened("a:b", MPI_MODE_RDONLY | MPI_MODE_SEQUENTIAL | MPI_MODE_DELETE_ON_CLOSE);
    REFUSED(MPI_ERR_UNSUPPORTED_OPERATION, "sequential", MPI_File_read_at(file, 0, data, 1, MPI_INT, IGNORE));
    REFUSED(MPI_ERR_UNSUPPORTED_OPERATION, "sequential", MPI_File_seek_shared(file, 0, MPI_SEEK_SET));
    REFUSED(MPI_ERR_ARG, "DISPLACEMENT_CURRENT",
            MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL));
    MPI_File stale = file;
    OK(MPI_File_close(&file));
    REFUSED(MPI_ERR_FILE, "freed", MPI_File_sync(stale));
    REFUSED(MPI_ERR_FILE, "null", MPI_File_close(&file));
}

static void arguments(void) {
    MPI_File file = opened("arguments", SCRATCH);
    MPI_Datatype backwards = vector_of(MPI_INT, 2, -1), empty = vector_of(MPI_INT, 0, 1);
    MPI_Request request;
    REFUSED(MPI_ERR_TYPE, "negative", MPI_File_set_view(file, 0, MPI_INT, backwards, "native", MPI_INFO_NULL));
    REFUSED(MPI_ERR_TYPE, "whole number", MPI_File_set_view(file, 0, MPI_INT, MPI_SHORT, "native", MPI_INFO_NULL));
    REFUSED(MPI_ERR_NOT_SAME, "etype",
            MPI_File_set_view(file, 0, rank ? MPI_INT : MPI_BYTE, MPI_INT, "native", MPI_INFO_NULL));
    REFUSED(rank ? MPI_ERR_ARG : MPI_ERR_UNSUPPORTED_DATAREP, rank ? "rank 0" : "xdr",
            MPI_File_set_view(file, 0, MPI_INT, MPI_INT, rank ? "native" : "xdr", MPI_INFO_NULL));
    REFUSED(MPI_ERR_NOT_SAME, "size", MPI_File_set_size(file, rank));
    REFUSED(MPI_ERR_NOT_SAME, "flag", MPI_File_set_atomicity(file, rank));
    OK(MPI_File_set_view(file, 0, MPI_INT, empty, "native", MPI_INFO_NULL) || MPI_File_write_all(file, data, 0, MPI_INT, IGNORE));
    REFUSED(MPI_ERR_TYPE, "no data", MPI_File_write(file, data, 1, MPI_INT, IGNORE));

    interleave(file, 1, size);
    REFUSED(MPI_ERR_ARG, "-1", MPI_File_write_at(file, -1, data, 1, MPI_INT, IGNORE));
    REFUSED(MPI_ERR_ARG, "beyond", MPI_File_write_at(file, 1L << 60, data, 1, MPI_INT, IGNORE));
    REFUSED(MPI_ERR_ARG, "leaves the view", MPI_File_seek(file, -1, MPI_SEEK_CUR));
    REFUSED(MPI_ERR_ARG, "whence", MPI_File_seek_shared(file, 0, 7));
    REFUSED(MPI_ERR_TYPE, "whole number", MPI_File_iwrite(file, data, 3, MPI_BYTE, &request));
    CHECK(ask(MPI_File_get_position, file) == 0 && ask(MPI_File_get_size, file) == 0);
    REFUSED(MPI_ERR_IO, "no split", MPI_File_read_all_end(file, data, IGNORE));
    OK(MPI_File_write_all_begin(file, data, 1, MPI_INT));
    REFUSED(MPI_ERR_IO, "MPI_File_write_all_end", MPI_File_read_all_begin(file, data, 1, MPI_INT));
    OK(MPI_File_write_all_end(file, data, IGNORE));

    /* Rank 0 is refused, but still writes for the others. */
    int found[N], count = rank ? N : -1, class = rank ? MPI_SUCCESS : MPI_ERR_COUNT;
    REFUSED(class, "", MPI_File_write_at_all(file, 0, data, count, MPI_INT, IGNORE));
    REFUSED(class, "", MPI_File_read_at_all(file, 0, found, count, MPI_INT, IGNORE));
    CHECK(rank == 0 || !memcmp(found, data, sizeof data));
    REFUSED(class, "", MPI_File_write_ordered(file, data, count, MPI_INT, IGNORE));
    OK(MPI_File_close(&file));
}

static void hints(void) {
    MPI_File file;
    MPI_Info info;
    struct stat status;
    const char *pairs[][3] = {{"cb_nodes", "1", "1"}, {"cb_buffer_size", "99999999999", "268435456"},
                              {"collective_buffering", "perhaps", "true"}, {"filename", "other", "hints"},
                              {"file_perm", "0600", ""}, {"romio_ds_write", "enable", ""}};
    MPI_Info_create(&info);
    for (int i = 0; i < LENGTH(pairs); i++) MPI_Info_set(info, pairs[i][0], pairs[i][1]);
    OK(MPI_File_open(WORLD, "hints", SCRATCH, info, &file) || MPI_Info_free(&info) || MPI_File_get_info(file, &info));
    for (int i = 0; i < LENGTH(pairs); i++) {
        char value[32] = "";
        MPI_Info_get_string(info, pairs[i][0], &(int){sizeof value}, value, &(int){0});
        CHECK(!strcmp(value, pairs[i][2]));
    }
    CHECK(stat("hints", &status) == 0 && (status.st_mode & 0777) == 0600);
    MPI_Info_set(info, "cb_nodes", rank ? "1" : "2");
    REFUSED(MPI_ERR_NOT_SAME, "hints", MPI_File_set_info(file, info));
    OK(MPI_File_close(&file));
}

static int calls;
static MPI_File heard;

static void handler(MPI_File *file, int *code, ...) {
    calls++;
    heard = *file;
}

/* The communicators keep their fatal handlers throughout. */
static void handlers(void) {
    MPI_Errhandler mine, found;
    MPI_Request request;
    OK(MPI_File_get_errhandler(MPI_FILE_NULL, &found));
    CHECK(found == MPI_ERRORS_RETURN);
    OK(MPI_File_create_errhandler(handler, &mine) || MPI_File_set_errhandler(MPI_FILE_NULL, mine));
    OK(MPI_Errhandler_free(&mine));
    CHECK(try_open("missing", MPI_MODE_RDONLY) && MPI_File_delete("missing", MPI_INFO_NULL));
    CHECK(calls == 2 && heard == MPI_FILE_NULL);
    MPI_File full = opened("/dev/full", MPI_MODE_WRONLY), gone = opened("gone", SCRATCH), was = gone;
    OK(MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_RETURN));
    OK(MPI_File_iwrite(full, data, 1, MPI_INT, &request));
    REFUSED(MPI_ERR_NO_SPACE, "/dev/full", MPI_Wait(&request, IGNORE));
    OK(MPI_File_call_errhandler(full, MPI_ERR_IO));
    CHECK(calls == 4 && heard == full);
    if (rank == 0) OK(MPI_File_delete("gone", MPI_INFO_NULL));
    REFUSED(MPI_ERR_NO_SUCH_FILE, "delete", MPI_File_close(&gone));
    CHECK(calls == 5 && heard == was && gone == MPI_FILE_NULL);

    interleave(full, 1, size);
    REFUSED(MPI_ERR_NO_SPACE, "cannot write", MPI_File_write_all(full, data, N, MPI_INT, IGNORE));
    OK(MPI_File_close(&full));
}

/* Only rank 0 writes, and it may not pass 64 KiB. Only the last rank has data beyond. */
static void a_failure_reaches_the_ranks_whose_data_it_loses(void) {
    MPI_File file = opened("limited", SCRATCH);
    struct rlimit old;
    hint(file, "cb_nodes", "1");
    hint(file, "cb_buffer_size", "4096");
    interleave(file, 1, 64);
    OK(MPI_File_write_all(file, data, 256, MPI_INT, IGNORE));
    signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &old);
    if (rank == 0) setrlimit(RLIMIT_FSIZE, &(struct rlimit){64 << 10, old.rlim_max});
    int code = MPI_File_write_at_all(file, 0, data, next ? 256 : 512, MPI_INT, IGNORE);
    setrlimit(RLIMIT_FSIZE, &old);
    REFUSED(next ? MPI_SUCCESS : MPI_ERR_IO, next ? "" : "rank 0 cannot write", code);
    OK(MPI_File_close(&file));
}

/* A disk that fills up under pieces that are mapped, gathered or long. */
static void small_disk(void) {
    static int much[1 << 18];
    for (int way = 0; way < 3; way++) {
        MPI_File file = opened("filling", SCRATCH);
        interleave(file, way == 2 ? LENGTH(much) : 1, size);
        int code = (way ? MPI_File_write_all : MPI_File_write)(file, much, LENGTH(much), MPI_INT, IGNORE);
        REFUSED(MPI_ERR_NO_SPACE, "filling", code);
        REFUSED(MPI_ERR_NO_SPACE, "filling", MPI_File_preallocate(file, 1 << 30));
        OK(MPI_File_close(&file));
    }
}

static int entries(const char *path) {
    DIR *folder = opendir(path);
    int count = 0;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static void closing_leaves_no_descriptor_or_thread(void) {
    int before = 0;
    for (int i = 0; i < 30; i++) {
        MPI_File file = opened("again", SCRATCH);
        OK(MPI_File_write_ordered_begin(file, data, 1, MPI_INT) || MPI_File_write_ordered_end(file, data, IGNORE));
        OK(MPI_File_close(&file));
        if (i == 0) before = entries("/proc/self/fd") + entries("/proc/self/task");
    }
    CHECK(entries("/proc/self/fd") + entries("/proc/self/task") < before + 10);
}

int main(int argc, char **argv) {
    begin_in(argv[1]);
    for (int i = 0; i < N; i++) data[i] = i * size + rank;
    if (argc > 2) return small_disk(), end();
    opening();
    modes();
    arguments();
    hints();
    handlers();
    a_failure_reaches_the_ranks_whose_data_it_loses();
    closing_leaves_no_descriptor_or_thread();
    return end();
}

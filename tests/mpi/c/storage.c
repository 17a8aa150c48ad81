/* File windows, declared access, migration and transfers to and from files. The argument is a folder. */
#include "check.h"

enum { WORDS = 4096, BYTES = WORDS * sizeof(long) };

static char part[4096], copy[4096];

static MPI_Info info_of(const char *key, const char *value) {
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, key, value);
    return info;
}

static MPI_Count counter(MPI_Win win, const char *name) {
    MPI_Count value;
    MPIX_Win_get_counter(win, name, &value);
    return value;
}

static long stored(const char *path, long index) {
    long word = -1;
    FILE *file = fopen(path, "rb");
    CHECK(file && !fseek(file, index * sizeof word, SEEK_SET) && fread(&word, sizeof word, 1, file) == 1);
    fclose(file);
    return word;
}

static void a_file_keeps_the_window(void) {
    MPI_Win win;
    long *mine, mark = -2 - rank;
    MPI_Win_allocate(BYTES, sizeof(long), info_of("farside_file", part), MPI_COMM_WORLD, &mine, &win);
    CHECK(MPIX_Win_will_need(rank, 0, WORDS, MPI_LONG, win) == MPI_SUCCESS);
    CHECK(counter(win, "bytes_prefetched") == BYTES);
    for (long i = 0; i < WORDS; i++) mine[i] = i * size + rank;
    MPIX_Win_done_with_c(rank, 0, WORDS, MPI_LONG, win);
    MPIX_Win_done_with(MPI_PROC_NULL, 0, 1, MPI_LONG, win);
    MPIX_Win_persist(win);
    CHECK(stored(part, 9) == 9 * size + rank);
    MPI_Win_fence(0, win);
    MPI_Put(&mark, 1, MPI_LONG, next, 0, 1, MPI_LONG, win);
    MPI_Win_fence(0, win);
    MPI_Win_free(&win);
    CHECK(stored(part, 0) == -2 - previous);
}

static void files_reach_a_migrating_window(void) {
    MPI_Win win;
    MPI_Count bytes;
    char reason[MPI_MAX_ERROR_STRING];
    long *mine, got;
    int route;
    MPI_Win_allocate(BYTES, sizeof(long), info_of("farside_access", "migrate"), MPI_COMM_WORLD, &mine, &win);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    REFUSED(MPI_ERR_RMA_SYNC, "read_file", MPIX_Win_read_file(part, 0, next, 0, 1, MPI_LONG, win, NULL, NULL, NULL));
    MPI_Win_lock_all(0, win);
    REFUSED(MPI_ERR_IO, copy, MPIX_Win_read_file(copy, 0, next, 0, 1, MPI_LONG, win, NULL, NULL, NULL));
    REFUSED(MPI_ERR_ARG, "offset", MPIX_Win_read_file(part, -1, next, 0, 1, MPI_LONG, win, NULL, NULL, NULL));
    REFUSED(MPI_ERR_RMA_RANGE, "covers", MPIX_Win_will_need(next, 1, WORDS, MPI_LONG, win));

    /* The file has 10 words left, and they go to every other word of a page that may be cached. */
    MPI_Get(&got, 1, MPI_LONG, next, 2, 1, MPI_LONG, win);
    MPI_Win_flush(next, win);
    MPI_Datatype spread = vector_of(MPI_LONG, 20, 2);
    MPIX_Win_read_file(part, BYTES - 10 * sizeof(long), next, 0, 1, spread, win, &bytes, &route, reason);
    CHECK(bytes == 10 * sizeof(long) && route == MPIX_ROUTE_STAGED && strstr(reason, "target's"));
    MPI_Win_flush(next, win);
    for (long i = 0; i < 11; i++) {
        MPI_Get(&got, 1, MPI_LONG, next, 2 * i, 1, MPI_LONG, win);
        MPI_Win_flush(next, win);
        CHECK(got == (i < 10 ? (WORDS - 10 + i) * size + rank : 0));
    }
    int is_far = counter(win, "paths.mapped.operations") == 0;
    CHECK(counter(win, "pages_migrated") == 2 * is_far && counter(win, "cache_hits") == 10 * is_far);

    MPIX_Win_write_file_c(copy, sizeof(long), next, 0, 1, spread, win, &bytes, NULL, NULL);
    CHECK(stored(copy, 0) == 0 && stored(copy, 10) == (WORDS - 1) * size + rank);
    CHECK(counter(win, "bytes_from_storage") == 10 * sizeof(long) && counter(win, "bytes_to_storage") == bytes);
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
}

static void bad_hints_are_refused(void) {
    MPI_Win win;
    long *mine, own;
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
    MPI_Info nearby = info_of("farside_access", "nearby"), file = info_of("farside_file", part);
    REFUSED(MPI_ERR_INFO_VALUE, "remote or migrate", MPI_Win_allocate(8, 1, nearby, world, &mine, &win));
    REFUSED(MPI_ERR_INFO_VALUE, "allocated window", MPI_Win_create(&own, 8, 1, file, world, &win));
}

int main(int argc, char **argv) {
    begin();
    snprintf(part, sizeof part, "%s/part%d", argv[1], rank);
    snprintf(copy, sizeof copy, "%s/copy%d", argv[1], rank);
    a_file_keeps_the_window();
    files_reach_a_migrating_window();
    bad_hints_are_refused();
    return end();
}

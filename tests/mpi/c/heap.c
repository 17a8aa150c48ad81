/* Memory from MPI_Alloc_mem and MPI_Win_allocate behaves like malloc's. The argument is a folder. */
#include "check.h"

#include <pthread.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MIB = 1 << 20 };
static const char ALIGNMENT[] = "mpi_minimum_memory_alignment";

static MPI_Info info_of(const char *key, const char *value) {
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, key, value);
    return info;
}

static long page_faults(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt;
}

static void a_loop_reuses_its_pages_and_its_file(void) {
    char *block;
    MPI_Win win;
    long before = page_faults();
    for (int step = 0; step < 50; step++) {
        MPI_Alloc_mem(MIB, MPI_INFO_NULL, &block);
        memset(block, 1, MIB);
        MPI_Free_mem(block);
        MPI_Win_allocate(MIB, 1, MPI_INFO_NULL, MPI_COMM_SELF, &block, &win);
        CHECK(block[0] == 0 && block[MIB - 1] == 0);
        memset(block, 1, MIB);
        MPI_Win_free(&win);
    }
    CHECK(page_faults() - before < 4 * MIB / getpagesize());
    MPI_Alloc_mem(MIB, info_of("farside_memory", "host"), &block);
    CHECK(block[0] == 0 && block[MIB - 1] == 0);
    MPI_Free_mem(block);

    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){64 * MIB, usual.rlim_max});
    for (int step = 1; step <= 2000; step++) {
        MPI_Alloc_mem(step * 30000, MPI_INFO_NULL, &block);
        MPI_Free_mem(block);
    }
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    REFUSED(MPI_ERR_NO_MEM, "ulimit -f", MPI_Alloc_mem(65 * MIB, MPI_INFO_NULL, &block));
    setrlimit(RLIMIT_FSIZE, &usual);
}

static void alignment_is_honoured(const char *text, const char *folder) {
    uintptr_t align = strtoul(text, NULL, 10);
    MPI_Info info = info_of(ALIGNMENT, text);
    MPI_Comm host;
    MPI_Win wins[4];
    MPI_Aint bytes;
    int unit;
    char *blocks[6], path[4096];
    variant = text;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Alloc_mem(1000, info, &blocks[0]);
    MPI_Alloc_mem(1, info, &blocks[1]);
    MPI_Win_allocate(1000, 1, info, MPI_COMM_WORLD, &blocks[2], &wins[0]);
    /* Only the first part of a contiguous window can be aligned. */
    MPI_Win_allocate_shared(1000, 1, info, host, &blocks[3], &wins[1]);
    MPI_Win_shared_query(wins[1], 0, &bytes, &unit, &blocks[3]);
    MPI_Info_set(info, "alloc_shared_noncontig", "true");
    MPI_Win_allocate_shared(1000, 1, info, host, &blocks[4], &wins[2]);
    snprintf(path, sizeof path, "%s/%d", folder, rank);
    MPI_Info_set(info, "farside_file", path);
    MPI_Win_allocate(1000, 1, info, MPI_COMM_WORLD, &blocks[5], &wins[3]);
    for (int i = 0; i < LENGTH(blocks); i++) CHECK((uintptr_t)blocks[i] % align == 0);
    for (int i = 0; i < LENGTH(wins); i++) MPI_Win_free(&wins[i]);
    for (int i = 0; i < 2; i++) MPI_Free_mem(blocks[i]);
    variant = "";
}

/* The program's own handlers, which it has installed before MPI_Init, count in this block. */
static int *handled;
static void count_handler(void) { if (handled) ++*handled; }

static void a_forked_child_has_a_copy(void) {
    enum { LARGE = 40 * MIB };
    char *blocks[3], go = 0;
    int gate[2], status, lengths[] = {100, LARGE, MIB};
    MPI_Win win;
    MPI_Alloc_mem(lengths[0], MPI_INFO_NULL, &blocks[0]);
    MPI_Alloc_mem(lengths[1], MPI_INFO_NULL, &blocks[1]);
    MPI_Win_allocate(lengths[2], 1, MPI_INFO_NULL, MPI_COMM_WORLD, &blocks[2], &win);
    for (int i = 0; i < 3; i++) blocks[i][0] = blocks[i][lengths[i] - 1] = 1;
    MPI_Alloc_mem(sizeof *handled, MPI_INFO_NULL, &handled);
    *handled = 0;
    blocks[1][MIB] = 1;
    CHECK(mprotect(blocks[1] + MIB, getpagesize(), PROT_NONE) == 0);
    CHECK(system("true") == 0 && pipe(gate) == 0);
    pid_t child = fork();
    if (child == 0) {
        int wrong = read(gate[0], &go, 1) != 1;
        for (int i = 0; i < 3; i++) wrong |= blocks[i][0] != 1 || blocks[i][lengths[i] - 1] != 1, blocks[i][0] = 9;
        wrong |= blocks[1][LARGE / 2] != 0 || *handled != 2;
        MPI_Free_mem(blocks[1]);
        _exit(wrong || MPI_Alloc_mem(1, MPI_INFO_NULL, &blocks[1]) == MPI_SUCCESS);
    }
    for (int i = 0; i < 3; i++) blocks[i][lengths[i] - 1] = 2;
    blocks[1][LARGE / 2] = 2;
    CHECK(write(gate[1], &go, 1) == 1 && waitpid(child, &status, 0) == child && status == 0 && *handled == 1);
    MPI_Win_fence(0, win);
    MPI_Get(&go, 1, MPI_CHAR, next, lengths[2] - 1, 1, MPI_CHAR, win);
    MPI_Win_fence(0, win);
    for (int i = 0; i < 3; i++) CHECK(go == 2 && blocks[i][0] == 1 && blocks[i][lengths[i] - 1] == 2);
    MPI_Win_free(&win);
}

int main(int argc, char **argv) {
    void *block;
    pthread_atfork(count_handler, NULL, count_handler);
    begin();
    a_loop_reuses_its_pages_and_its_file();
    const char *alignments[] = {"1", "256", "4096", "65536", "1073741824"};
    for (int i = 0; i < LENGTH(alignments); i++) alignment_is_honoured(alignments[i], argv[1]);
    REFUSED(MPI_ERR_INFO_VALUE, "power of two", MPI_Alloc_mem(1, info_of(ALIGNMENT, "96"), &block));
    a_forked_child_has_a_copy();
    return end();
}

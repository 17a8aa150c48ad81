/* Times messages and collectives at every power of two, among any number of ranks, and checks every result.
 *
 *   sweep CELL...       prints "CELL microseconds" for each
 *   sweep list RANKS    prints the names of the cells for a job of that size
 *
 * Messages pass between the first rank and the last. The size in a name is that of one message, or of
 * the block that one rank gets from another. */
#include "harness.h"

enum { FLIGHT = 64, KIB = 1 << 10, MIB = 1 << 20, LARGEST = 4 * MIB, MOST_RECEIVED = 16 * MIB };

static long *mine, *theirs;
static int words, last;

static long value(int owner, long i) { return 1 + owner + ranks * i; }

/* Each pattern is a step, and what the steps leave in word i of `theirs`: 0 where nothing arrives. */

static void ping_pong(void) {
    if (rank == 0) MPI_Send(mine, words, MPI_LONG, last, 0, MPI_COMM_WORLD);
    if (rank == 0 || rank == last) MPI_Recv(theirs, words, MPI_LONG, last - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == last) MPI_Send(mine, words, MPI_LONG, 0, 0, MPI_COMM_WORLD);
}

static long after_ping_pong(long i) { return rank == 0 || rank == last ? value(last - rank, i) : 0; }

/* A window of nonblocking sends, and an empty answer once all of them have arrived. */
static void stream(void) {
    MPI_Request requests[FLIGHT];
    if (rank != 0 && rank != last) return;
    for (int i = 0; i < FLIGHT; i++)
        if (rank == 0) MPI_Isend(mine + i * words, words, MPI_LONG, last, 0, MPI_COMM_WORLD, requests + i);
        else MPI_Irecv(theirs + i * words, words, MPI_LONG, 0, 0, MPI_COMM_WORLD, requests + i);
    MPI_Waitall(FLIGHT, requests, MPI_STATUSES_IGNORE);
    if (rank == 0) MPI_Recv(NULL, 0, MPI_LONG, last, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else MPI_Send(NULL, 0, MPI_LONG, 0, 1, MPI_COMM_WORLD);
}

static long after_stream(long i) { return rank == last ? value(0, i) : 0; }

static void allreduce(void) { MPI_Allreduce(mine, theirs, words, MPI_LONG, MPI_SUM, MPI_COMM_WORLD); }
static long after_allreduce(long i) { return ranks * (value(0, i) + value(last, i)) / 2; }

/* From the first rank and then from the last: a root that never received could run ahead. */
static void broadcast(void) {
    MPI_Bcast(rank == 0 ? mine : theirs, words, MPI_LONG, 0, MPI_COMM_WORLD);
    MPI_Bcast(rank == last ? mine : theirs + words, words, MPI_LONG, last, MPI_COMM_WORLD);
}

static long after_broadcast(long i) {
    int root = i < words ? 0 : last;
    return root == rank ? 0 : value(root, i % words);
}

static void allgather(void) { MPI_Allgather(mine, words, MPI_LONG, theirs, words, MPI_LONG, MPI_COMM_WORLD); }
static long after_allgather(long i) { return value(i / words, i % words); }

static void alltoall(void) { MPI_Alltoall(mine, words, MPI_LONG, theirs, words, MPI_LONG, MPI_COMM_WORLD); }
static long after_alltoall(long i) { return value(i / words, rank * words + i % words); }

typedef struct {
    const char *name;
    void (*step)(void);
    long (*expected)(long i);
    /* The blocks in a rank's buffer, and the operations in a step, over which its time is divided. */
    long blocks, operations;
} Pattern;

static void run(Pattern pattern, long bytes) {
    words = bytes / sizeof(long);
    long end = pattern.blocks * words;
    for (long i = 0; i <= end; i++) mine[i] = value(rank, i), theirs[i] = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    double us = measure(pattern.step, 1);
    for (long i = 0; i < end; i++) require(theirs[i] == pattern.expected(i) && mine[i] == value(rank, i));
    require(theirs[end] == 0);
    report(us / pattern.operations);
}

/* Runs the cell of that name; with no name, lists them all. */
static void cell(const char *wanted) {
    const Pattern patterns[] = {
        {"ping-pong", ping_pong, after_ping_pong, 1, 2},
        {"stream", stream, after_stream, FLIGHT, FLIGHT},
        {"allreduce", allreduce, after_allreduce, 1, 1},
        {"broadcast", broadcast, after_broadcast, 2, 2},
        {"allgather", allgather, after_allgather, ranks, 1},
        {"alltoall", alltoall, after_alltoall, ranks, 1},
    };
    for (size_t p = 0; p < sizeof patterns / sizeof *patterns; p++)
        for (long bytes = sizeof(long); bytes <= LARGEST && bytes * patterns[p].blocks <= MOST_RECEIVED; bytes *= 2) {
            char name[64];
            long unit = bytes >= MIB ? MIB : bytes >= KIB ? KIB : 1;
            snprintf(name, sizeof name, "%s/%ld%s", patterns[p].name, bytes / unit,
                     unit == MIB ? "MiB" : unit == KIB ? "KiB" : "B");
            if (!wanted) puts(name);
            else if (!strcmp(wanted, name)) cell_name = wanted, run(patterns[p], bytes);
        }
}

int main(int argc, char **argv) {
    if (argc == 3 && !strcmp(argv[1], "list")) return ranks = atoi(argv[2]), cell(NULL), 0;
    if (argc < 2 || !strcmp(argv[1], "list")) return fprintf(stderr, "usage: sweep CELL... | sweep list RANKS\n"), 2;
    MPI_Init(&argc, &argv);
    join_job();
    if (ranks < 2) fprintf(stderr, "sweep: needs two ranks or more\n"), MPI_Abort(MPI_COMM_WORLD, 2);
    last = ranks - 1;
    mine = aligned_alloc(4096, MOST_RECEIVED + 4096), theirs = aligned_alloc(4096, MOST_RECEIVED + 4096);
    for (int i = 1; i < argc; i++) cell(argv[i]);
    free(mine), free(theirs);
    MPI_Finalize();
}

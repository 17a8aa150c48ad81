/* What each operation asks of the imitated NIC, between two ranks. Every result is checked.
 *
 *   costs [CELL...]    prints "CELL round-trips pins pinned-bytes rdma messages message-bytes" for one step of each
 *
 * Run it under `tests/imitation/run --round-trips`. Round trips are those of the shortest step, since a stall can only
 * add to them. The rest are means of both ranks' counts. */
#define _GNU_SOURCE
#include "../../tests/imitation/nic/counts.h"
#include <limits.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { MIB = 1 << 17, WORDS = 8 * MIB, WARM = 3, STEPS = 16, BURST = 256, ROWS = 64, ROW = 1024, PITCH = 16384 };
enum { COUNTS = sizeof(Counts) / sizeof(long) };
typedef enum { PASSIVE, OWN_LOCKS, BOTH } Mode;

static MPI_Win win, dynamic;
static MPI_Datatype rows;
static MPI_Aint region;
static long *mine, *got, *exposed, *attached, step;
static int rank;
static const char *cell_name;

static void require(int holds) {
    if (holds) return;
    fprintf(stderr, "%s: wrong data on rank %d\n", cell_name, rank);
    MPI_Abort(MPI_COMM_WORLD, 3);
}

static long value(long i) { return 1 + 3 * i; }
static void flush(void) { MPI_Win_flush(1, win); }
static void put(long *from, int words, long at) { MPI_Put(from, words, MPI_LONG, 1, at, words, MPI_LONG, win); }
static void get(long *to, int words, long at) { MPI_Get(to, words, MPI_LONG, 1, at, words, MPI_LONG, win); }

static void put_word(void) { put(mine, 1, 0), flush(); }
static void get_word(void) { get(got, 1, 0), flush(); }
static void put_page(void) { put(mine, 512, 0), flush(); }
static void put_large(void) { put(mine, MIB, 0), flush(); }
static void get_large(void) { get(got, MIB, 0), flush(); }
static void put_from_window(void) { put(exposed, MIB, 0), flush(); }
static void put_rows(void) { MPI_Put(mine, 1, rows, 1, 0, 1, rows, win), flush(); }
static void locked_put(void) { MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win), put(mine, 1, 0), MPI_Win_unlock(1, win); }

static void put_burst(void) {
    for (int i = 0; i < BURST; i++) put(mine + 37 * i, 1, 37 * i);
    flush();
}

static void get_burst(void) {
    for (int i = 0; i < BURST; i++) get(got + 37 * i, 1, 37 * i);
    flush();
}

static void put_and_reuse(void) {
    for (int i = 0; i < 16; i++) {
        long word = value(i);
        put(&word, 1, i), MPI_Win_flush_local(1, win);
    }
    flush();
}

static void fetch_add(void) {
    long one = 1, before;
    MPI_Fetch_and_op(&one, &before, MPI_LONG, 1, 1, MPI_SUM, win), flush();
    require(before == step);
}

/* The same addresses, with new pages each time: no registration may be kept. */
static void put_remapped(void) {
    static void *place;
    long *fresh = place = mmap(place, MIB * sizeof(long), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(fresh, mine, MIB * sizeof(long));
    put(fresh, MIB, 0), flush();
    munmap(fresh, MIB * sizeof(long));
}

static void get_attached(int words) { MPI_Get(got, words, MPI_LONG, 1, region, words, MPI_LONG, dynamic), MPI_Win_flush(1, dynamic); }
static void get_attached_word(void) { get_attached(1); }
static void get_attached_large(void) { get_attached(MIB); }

static void ping_pong(int words) {
    if (rank == 0) MPI_Send(mine, words, MPI_LONG, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(got, words, MPI_LONG, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(mine, words, MPI_LONG, 0, 0, MPI_COMM_WORLD);
}

static void send_word(void) { ping_pong(1); }
static void send_large(void) { ping_pong(MIB); }

/* `last` is the last word that the step moves: into `got` if it reads, and else into the target's window. */
static void run(void (*body)(void), Mode mode, int reads, long last) {
    Counts before = {0}, first, final;
    long fewest_hops = LONG_MAX;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, win);
    for (long i = 0; i < WORDS; i++) got[i] = 0, exposed[i] = reads || rank == 0 ? value(i) : 0;
    MPI_Win_unlock(rank, win);
    MPI_Barrier(MPI_COMM_WORLD);
    if (mode == PASSIVE && rank == 0) MPI_Win_lock_all(0, win), MPI_Win_lock_all(0, dynamic);
    for (step = 0; step < WARM + STEPS; step++) {
        if (step == WARM) MPI_Barrier(MPI_COMM_WORLD), before = counts_now();
        long start = counts_now().hops;
        if (mode == BOTH || rank == 0) body();
        long hops = counts_now().hops - start;
        if (step >= WARM && hops < fewest_hops) fewest_hops = hops;
    }
    MPI_Barrier(MPI_COMM_WORLD);
    Counts after = counts_now();
    if (mode == PASSIVE && rank == 0) MPI_Win_unlock_all(win), MPI_Win_unlock_all(dynamic);
    MPI_Allreduce(&before, &first, COUNTS, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    MPI_Allreduce(&after, &final, COUNTS, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, win);
    if (last >= 0 && rank == !reads) require((reads ? got : exposed)[last] == value(last));
    MPI_Win_unlock(rank, win);
#define MEAN(field) ((double)(final.field - first.field) / STEPS)
    if (rank == 0)
        printf("%s %.1f %.2f %.0f %.2f %.2f %.0f\n", cell_name, fewest_hops / 2.0, MEAN(pins), MEAN(pinned_bytes), MEAN(rdma),
               MEAN(messages), MEAN(message_bytes)), fflush(stdout);
}

static void cell(const char *wanted) {
#define CELL(name, ...) if (!wanted || !strcmp(wanted, name)) cell_name = name, run(__VA_ARGS__)
    CELL("8B-put", put_word, PASSIVE, 0, 0);
    CELL("8B-get", get_word, PASSIVE, 1, 0);
    CELL("4KiB-put", put_page, PASSIVE, 0, 511);
    CELL("fetch-add", fetch_add, PASSIVE, 0, -1);
    CELL("lock-put-unlock", locked_put, OWN_LOCKS, 0, 0);
    CELL("16-puts-flush-local", put_and_reuse, PASSIVE, 0, 15);
    CELL("256-puts", put_burst, PASSIVE, 0, 37 * (BURST - 1));
    CELL("256-gets", get_burst, PASSIVE, 1, 37 * (BURST - 1));
    CELL("1MiB-put", put_large, PASSIVE, 0, MIB - 1);
    CELL("1MiB-get", get_large, PASSIVE, 1, MIB - 1);
    CELL("1MiB-put-from-window", put_from_window, PASSIVE, 0, MIB - 1);
    CELL("1MiB-put-remapped", put_remapped, PASSIVE, 0, MIB - 1);
    CELL("64-rows-of-8KiB-put", put_rows, PASSIVE, 0, (ROWS - 1) * PITCH + ROW - 1);
    CELL("dynamic-8B-get", get_attached_word, PASSIVE, 1, 0);
    CELL("dynamic-1MiB-get", get_attached_large, PASSIVE, 1, MIB - 1);
    CELL("8B-ping-pong", send_word, BOTH, 1, 0);
    CELL("1MiB-ping-pong", send_large, BOTH, 1, MIB - 1);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    mine = malloc(WORDS * sizeof(long)), got = malloc(WORDS * sizeof(long)), attached = malloc(MIB * sizeof(long));
    for (long i = 0; i < WORDS; i++) mine[i] = value(i);
    memcpy(attached, mine, MIB * sizeof(long));
    MPI_Type_vector(ROWS, ROW, PITCH, MPI_LONG, &rows), MPI_Type_commit(&rows);
    MPI_Win_allocate(WORDS * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &exposed, &win);
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &dynamic);
    MPI_Win_attach(dynamic, attached, MIB * sizeof(long));
    MPI_Get_address(attached, &region);
    MPI_Bcast(&region, 1, MPI_AINT, 1, MPI_COMM_WORLD);

    if (argc == 1) cell(NULL);
    for (int i = 1; i < argc; i++) cell(argv[i]);

    MPI_Win_detach(dynamic, attached), MPI_Win_free(&dynamic), MPI_Win_free(&win), MPI_Type_free(&rows);
    MPI_Finalize();
}

/* registrations reused     Transfers from the same memory pin it once.
 * registrations changed    After its pages have changed, they move the new ones. The imitation aborts otherwise.
 * registrations shmat      The same for shmat with SHM_REMAP, of which the kernel tells no userfaultfd. */
#include "common.h"

#include "changes.h"
#include <signal.h>
#include <sys/shm.h>
#include <sys/wait.h>

enum { WORDS = LEN / sizeof(long) };

static MPI_Win win, dynamic;
static long *exposed, round_number;
static int file, segment;

/* Transfers. Both ranks call each with a buffer of their own, and the data is checked. */

static void put(long *buffer) {
    fill(buffer, WORDS, ++round_number);
    MPI_Win_fence(0, win);
    if (rank == 0) MPI_Put(buffer, WORDS, MPI_LONG, 1, 0, WORDS, MPI_LONG, win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    CHECK(rank == 0 || holds(exposed, WORDS, round_number));
}

static void get(long *buffer) {
    fill(exposed, WORDS, ++round_number);
    MPI_Win_fence(0, win);
    if (rank == 0) MPI_Get(buffer, WORDS, MPI_LONG, 1, 0, WORDS, MPI_LONG, win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    CHECK(rank == 1 || holds(buffer, WORDS, round_number));
}

static void send(long *buffer) {
    round_number++;
    if (rank == 0) fill(buffer, WORDS, round_number), MPI_Send(buffer, WORDS, MPI_LONG, 1, 0, MPI_COMM_WORLD);
    else MPI_Recv(buffer, WORDS, MPI_LONG, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(holds(buffer, WORDS, round_number));
}

/* Rank 1's buffer is attached for one put and one get. */
static void access_attached(long *buffer) {
    MPI_Aint address;
    MPI_Get_address(buffer, &address);
    if (rank == 1) MPI_Win_attach(dynamic, buffer, LEN);
    MPI_Bcast(&address, 1, MPI_AINT, 1, MPI_COMM_WORLD);
    for (int source = 0; source < 2; source++) {
        round_number++;
        if (rank == source) fill(buffer, WORDS, round_number);
        MPI_Win_fence(0, dynamic);
        if (rank == 0 && source == 0) MPI_Put(buffer, WORDS, MPI_LONG, 1, address, WORDS, MPI_LONG, dynamic);
        if (rank == 0 && source == 1) MPI_Get(buffer, WORDS, MPI_LONG, 1, address, WORDS, MPI_LONG, dynamic);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, dynamic);
        CHECK(holds(buffer, WORDS, round_number));
    }
    if (rank == 1) MPI_Win_detach(dynamic, buffer);
}

/* A window is created over both buffers for one put. */
static void access_created(long *buffer) {
    MPI_Win created;
    round_number++;
    if (rank == 0) fill(buffer, WORDS, round_number);
    MPI_Win_create(buffer, LEN, sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &created);
    MPI_Win_fence(0, created);
    if (rank == 0) MPI_Put(buffer, WORDS, MPI_LONG, 1, 0, WORDS, MPI_LONG, created);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, created);
    MPI_Win_free(&created);
    CHECK(holds(buffer, WORDS, round_number));
}

static const struct {
    const char *name;
    void (*run)(long *buffer);
    int exposes;
} TRANSFERS[] = {{"put", put, 0}, {"get", get, 0}, {"send", send, 0}, {"attach", access_attached, 1}, {"create", access_created, 1}};

/* More kinds of memory, and more ways to change it */

static void *from_malloc(void) { return malloc(LEN); }

static void *from_mpi(void) {
    void *memory;
    MPI_Alloc_mem(LEN, MPI_INFO_NULL, &memory);
    return memory;
}

static void *from_a_window(void) { return exposed + WORDS; }

static void *from_a_file(void) {
    CHECK((file = memfd_create("buffer", 0)) >= 0 && !ftruncate(file, LEN));
    return mmap(NULL, LEN, RW, MAP_SHARED, file, 0);
}

static void *attach_segment(void *place) {
    CHECK((segment = shmget(IPC_PRIVATE, LEN, 0600)) >= 0);
    CHECK(shmat(segment, place, SHM_REMAP) == place && !shmctl(segment, IPC_RMID, NULL));
    return place;
}

static void *from_a_segment(void) { return attach_segment(private_memory()); }

static void *by_free(void *memory) {
    free(memory);
    malloc_trim(0);
    return from_malloc();
}

/* The large block makes the heap give pages back. */
static void *by_free_mem(void *memory) {
    void *large;
    MPI_Alloc_mem(256 << 20, MPI_INFO_NULL, &large);
    MPI_Free_mem(memory), MPI_Free_mem(large);
    return from_mpi();
}

static void *by_punching_a_hole(void *memory) {
    CHECK(!fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, LEN));
    return memory;
}

static void *by_shmdt(void *memory) {
    CHECK(!shmdt(memory));
    return attach_segment(memory);
}

/* The parent stores while the child shares the pages. The child then drops its own. */
static void *by_fork(void *memory) {
    int stored[2], status;
    fill(memory, WORDS, 1);
    CHECK(!pipe(stored));
    pid_t child = fork();
    if (!child) {
        int is_intact = read(stored[0], &status, 1) == 1 && holds(memory, WORDS, 1);
        munmap((void *)(((uintptr_t)memory + PAGE) & -PAGE), PAGE);
        _exit(!is_intact);
    }
    fill(memory, WORDS, 2);
    CHECK(write(stored[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
    close(stored[0]), close(stored[1]);
    return memory;
}

typedef struct {
    const char *name;
    void *(*obtain)(void), *(*change)(void *memory);
} Way;

#define WAY(obtain, change) {#obtain " " #change, obtain, change}

/* The break comes last, because it changes how malloc works. */
static const Way CHANGES[] = {
    WAY(private_memory, by_munmap), WAY(private_memory, by_mmap), WAY(private_memory, by_mremap_onto),
    WAY(private_memory, by_mremap_away), WAY(private_memory, by_madv_dontneed), WAY(private_memory, by_madv_free),
    WAY(private_memory, by_syscall), WAY(private_memory, by_mremap_keeping_the_range),
    WAY(private_memory, by_shrinking_and_growing), WAY(shared_memory, by_madv_remove),
    WAY(from_a_file, by_punching_a_hole), WAY(from_a_segment, by_shmdt), WAY(from_malloc, by_free),
    WAY(from_mpi, by_free_mem), WAY(private_memory, by_fork), WAY(from_mpi, by_fork), WAY(memory_below_the_break, by_brk),
};

static const Way SHMAT[] = {WAY(private_memory, attach_segment)};

static const Way REUSES[] = {
    WAY(private_memory, by_munmap), WAY(from_malloc, by_free), WAY(from_mpi, by_free_mem), WAY(from_a_window, NULL),
    WAY(memory_below_the_break, by_brk),
};

static void for_each_transfer(const Way *ways, int count, void check(const Way *way, int transfer)) {
    static char name[128];
    variant = name;
    for (const Way *way = ways; way < ways + count; way++) {
        for (int transfer = 0; transfer < LENGTH(TRANSFERS); transfer++) {
            snprintf(name, sizeof name, "%s, %s", way->name, TRANSFERS[transfer].name);
            check(way, transfer);
        }
    }
}

static void name_the_variant(int signal) { dprintf(STDERR_FILENO, "rank %d was at: %s\n", rank, variant); }

/* Two transfers come before each change, in case a cache keeps only what it has seen twice. */
static void moves_the_new_pages(const Way *way, int transfer) {
    long *buffer = way->obtain();
    for (int change = 0; change < 2; change++) {
        TRANSFERS[transfer].run(buffer), TRANSFERS[transfer].run(buffer);
        buffer = way->change(buffer);
    }
    TRANSFERS[transfer].run(buffer);
}

/* Small buffers for messages may be pinned meanwhile. Memory that has changed is cached again. */
static void pins_once(const Way *way, int transfer) {
    if (TRANSFERS[transfer].exposes) return;
    long *buffer = way->obtain();
    for (int change = 0; change < 2; change++) {
        for (int i = 0; i < 3; i++) TRANSFERS[transfer].run(buffer);
        Counts before = counts_now();
        for (int i = 0; i < 8; i++) TRANSFERS[transfer].run(buffer);
        Counts spent = spent_since(before);
        CHECK(spent.rdma_bytes >= 8L * LEN);
        CHECK(spent.pinned_bytes < 2 * LEN);
        if (way->change) buffer = way->change(buffer);
    }
}

int main(int argc, char **argv) {
    begin();
    await_both_rails();
    MPI_Win_allocate(2 * LEN, sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &exposed, &win);
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &dynamic);
    signal(SIGABRT, name_the_variant);
    if (!strcmp(argv[1], "reused")) for_each_transfer(REUSES, LENGTH(REUSES), pins_once);
    else if (!strcmp(argv[1], "shmat")) for_each_transfer(SHMAT, LENGTH(SHMAT), moves_the_new_pages);
    else for_each_transfer(CHANGES, LENGTH(CHANGES), moves_the_new_pages);
    MPI_Win_free(&dynamic), MPI_Win_free(&win);
    return end();
}

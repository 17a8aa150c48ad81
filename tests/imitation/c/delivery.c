/* delivery FILE    Whatever ends a put means that its data is in the target's memory, although writes land late.
 *
 * The target's window lies in FILE, which the origin maps too, so it can look without a further operation. */
#include "common.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

enum { WORDS = 2 * MIB };

static MPI_Win win;
static MPI_Aint base;
static long *target, *source, round_number;

/* The first `words` of the window are written in so many puts. */
static const struct {
    int words, puts;
} SHAPES[] = {{1, 1}, {512, 1}, {8000, 1}, {WORDS, 1}, {300, 300}, {64 * 1024, 64}, {WORDS, 4}};
static int words, puts_made;

static void put(int counter) {
    int each = words / puts_made;
    for (int at = 0; at < words; at += each) {
        MPI_Aint place = base + at * sizeof(long);
        if (counter < 0) MPI_Put(source + at, each, MPI_LONG, 1, place, each, MPI_LONG, win);
        else MPIX_Put_notify(source + at, each, MPI_LONG, 1, place, each, MPI_LONG, counter, win);
    }
}

static void check_delivery(const char *call) {
    variant = call;
    CHECK(holds(target, words, round_number));
}

static void by_flush(void) {
    if (rank == 1) return;
    MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, win);
    put(-1), MPI_Win_flush(1, win), check_delivery("MPI_Win_flush");
    MPI_Win_unlock(1, win);
}

/* A local completion must not make the flush forget the write. */
static void by_flush_all(void) {
    if (rank == 1) return;
    MPI_Win_lock_all(0, win);
    put(-1), MPI_Win_flush_local(1, win), MPI_Win_flush_all(win), check_delivery("MPI_Win_flush_all");
    MPI_Win_unlock_all(win);
}

static void by_unlock(void) {
    if (rank == 1) return;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
    put(-1), MPI_Win_unlock(1, win), check_delivery("MPI_Win_unlock");
}

static void by_unlock_all(void) {
    if (rank == 1) return;
    MPI_Win_lock_all(0, win);
    put(-1), MPI_Win_unlock_all(win), check_delivery("MPI_Win_unlock_all");
}

static void by_fence(void) {
    MPI_Win_fence(0, win);
    if (rank == 0) put(-1);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    if (rank == 1) check_delivery("MPI_Win_fence");
}

static void by_wait(void) {
    MPI_Group other = group_of(next);
    if (rank == 0) MPI_Win_start(other, 0, win), put(-1), MPI_Win_complete(win);
    else MPI_Win_post(other, 0, win), MPI_Win_wait(win), check_delivery("MPI_Win_wait");
    MPI_Group_free(&other);
}

/* The origin flushes only once the target has looked. */
static void by_notification(void) {
    if (rank == 0) {
        MPI_Win_lock_all(0, win), put(0);
        MPI_Recv(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Win_unlock_all(win);
    } else {
        MPIX_Win_notify_wait(win, 0, puts_made, NULL), check_delivery("MPIX_Win_notify_wait");
        MPIX_Win_notify_reset(win, 0, NULL);
        MPI_Send(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD);
    }
}

static void every_ending_delivers(void) {
    void (*endings[])(void) = {by_flush, by_flush_all, by_unlock, by_unlock_all, by_fence, by_wait, by_notification};
    for (int shape = 0; shape < LENGTH(SHAPES); shape++) {
        words = SHAPES[shape].words, puts_made = SHAPES[shape].puts;
        for (int i = 0; i < 2 * LENGTH(endings); i++) {
            fill(source, words, ++round_number);
            MPI_Barrier(MPI_COMM_WORLD);
            endings[i / 2]();
        }
    }
    MPI_Barrier(MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    begin();
    await_both_rails();
    int file = open(argv[1], O_RDWR);
    CHECK(file >= 0 && !ftruncate(file, WORDS * sizeof(long)));
    target = mmap(NULL, WORDS * sizeof(long), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    source = malloc(WORDS * sizeof(long));
    Counts before = counts_now();

    MPI_Win_create(target, rank * WORDS * sizeof(long), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    every_ending_delivers();
    MPI_Win_free(&win);

    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    MPI_Win_attach(win, target, WORDS * sizeof(long));
    MPI_Get_address(target, &base);
    MPI_Bcast(&base, 1, MPI_AINT, 1, MPI_COMM_WORLD);
    every_ending_delivers();
    MPI_Win_detach(win, target), MPI_Win_free(&win);

    /* The other providers delay only the writes that do not ask for delivery. */
    Counts spent = spent_since(before);
    CHECK(spent.rdma_bytes_of_nic[0] > 0 && spent.rdma_bytes_of_nic[1] > 0);
    CHECK(spent.late_writes > 0 || strcmp(getenv("IMITATION_PROVIDER"), "verbs"));
    return end();
}

/* Checked traffic between all ranks, for the seconds that the argument gives. For each second, rank 0
 * prints its number, the job's bytes, and the longest waits in milliseconds: for a word, and for a block.
 *
 * Each origin has a slot at every target, and reads it back before it writes it again. So a write that
 * lands late is found, and so is an addition or a message that is lost or repeated. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { BLOCK = 128 << 10, SLOT = BLOCK + 1, MESSAGE = 6000, MAX_RANKS = 64, MAX_SECONDS = 100000 };

static double start, bytes[MAX_SECONDS], word_wait[MAX_SECONDS], block_wait[MAX_SECONDS];
static long data[BLOCK], back[BLOCK], visits[MAX_RANKS];

static void require(int holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "wrong data: %s\n", what);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
}

static void fill(long *words, int count, long seed)
{
    for (int i = 0; i < count; i++)
        words[i] = seed * (i + 1L);
}

static int is_filled(const long *words, int count, long seed)
{
    long differences = 0;
    for (int i = 0; i < count; i++)
        differences |= words[i] ^ (seed * (i + 1L));
    return differences == 0;
}

static void flush(int target, MPI_Win win, double since, double *waits, size_t moved)
{
    MPI_Win_flush(target, win);
    double now = MPI_Wtime();
    int second = (int)(now - start);
    bytes[second] += (double)moved;
    if (now - since > waits[second])
        waits[second] = now - since;
}

static void visit(int rank, int target, MPI_Win win)
{
    MPI_Aint slot = (MPI_Aint)rank * SLOT;
    long one = 1, count;

    double since = MPI_Wtime();
    MPI_Fetch_and_op(&one, &count, MPI_LONG, target, slot + BLOCK, MPI_SUM, win);
    flush(target, win, since, word_wait, sizeof one);
    require(count == visits[target], "an addition was lost or repeated");

    since = MPI_Wtime();
    MPI_Get(back, BLOCK, MPI_LONG, target, slot, BLOCK, MPI_LONG, win);
    flush(target, win, since, block_wait, sizeof back);
    require(is_filled(back, BLOCK, count), "a block is not the last that was put");

    fill(data, BLOCK, ++visits[target]);
    since = MPI_Wtime();
    MPI_Put(data, BLOCK, MPI_LONG, target, slot, BLOCK, MPI_LONG, win);
    flush(target, win, since, block_wait, sizeof data);
}

static void report(int rank, int seconds)
{
    MPI_Allreduce(MPI_IN_PLACE, bytes, seconds, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, word_wait, MAX_SECONDS, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, block_wait, MAX_SECONDS, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    for (int second = 0; rank == 0 && second < seconds; second++)
        printf("%d %.0f %.1f %.1f\n", second, bytes[second], 1e3 * word_wait[second], 1e3 * block_wait[second]);
}

int main(int argc, char **argv)
{
    int rank, size, seconds = argc > 1 ? atoi(argv[1]) : 0;
    long *base;
    MPI_Win win;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (seconds < 1 || seconds > MAX_SECONDS / 2 || size > MAX_RANKS) {
        fprintf(stderr, "usage: traffic SECONDS, for up to %d s on up to %d ranks\n", MAX_SECONDS / 2, MAX_RANKS);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    MPI_Win_allocate((MPI_Aint)(size * SLOT * sizeof(long)), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    fill(base, size * SLOT, 0);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock_all(0, win);
    if (rank == 0)
        fputs("started\n", stderr);
    start = MPI_Wtime();
    for (int round = 1, more = 1; more; round++) {
        for (int step = 1; step < size; step++)
            visit(rank, (rank + step) % size, win);
        fill(data, MESSAGE, round);
        MPI_Sendrecv(data, MESSAGE, MPI_LONG, (rank + size / 2) % size, 0, back, MESSAGE, MPI_LONG, MPI_ANY_SOURCE, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        require(is_filled(back, MESSAGE, round), "a message was lost or repeated");
        more = MPI_Wtime() < start + seconds;
        MPI_Allreduce(MPI_IN_PLACE, &more, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    }
    MPI_Win_unlock_all(win);
    report(rank, seconds);
    MPI_Win_free(&win);
    MPI_Finalize();
    return 0;
}

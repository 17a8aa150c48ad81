/* What the MPI programs here share. Each has two ranks. */
#define _GNU_SOURCE
#include "../../mpi/c/check.h"
#include "../nic/counts.h"
#include <stdint.h>

enum { MIB = (1 << 20) / sizeof(long) };

static inline long word_of(long round, long index) { return round << 32 | index; }

static inline void fill(long *words, long count, long round) {
    for (long i = 0; i < count; i++) words[i] = word_of(round, i);
}

static inline int holds(const volatile long *words, long count, long round) {
    for (long i = count; i--;)
        if (words[i] != word_of(round, i)) return 0;
    return 1;
}

/* Collective: what both ranks together have asked of their NICs since each took `before`. */
static inline Counts spent_since(Counts before) {
    enum { FIELDS = sizeof(Counts) / sizeof(long) };
    Counts after = counts_now(), sum;
    long first[FIELDS], spent[FIELDS];
    memcpy(first, &before, sizeof first), memcpy(spent, &after, sizeof spent);
    for (int i = 0; i < FIELDS; i++) spent[i] -= first[i];
    MPI_Allreduce(spent, &sum, FIELDS, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    return sum;
}

/* Collective: returns once a put has used both rails, whose connections take a moment. */
static inline void await_both_rails(void) {
    long *base, *source = calloc(4 * MIB, sizeof(long));
    MPI_Win win;
    MPI_Win_allocate(4 * MIB * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    double start = MPI_Wtime();
    for (int done = 0; !done; MPI_Allreduce(MPI_IN_PLACE, &done, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD)) {
        CHECK(MPI_Wtime() - start < 30);
        MPI_Win_fence(0, win);
        MPI_Put(source, 4 * MIB, MPI_LONG, next, 0, 4 * MIB, MPI_LONG, win);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
        done = counts_now().rdma_bytes_of_nic[0] && counts_now().rdma_bytes_of_nic[1];
    }
    MPI_Win_free(&win);
    free(source);
}

/* Each collective against a plain loop, with and without MPI_IN_PLACE, on up to MOST ranks. */
#include "check.h"

enum { MOST = 8, ROOM = 4 * MOST };

static const MPI_Comm world = MPI_COMM_WORLD;
static int in_place, root, mine[ROOM], all[ROOM];
/* One int in every two: the blocks of the `v` forms, which lie in reverse order. */
static MPI_Datatype spaced;
static int ones[MOST], reversed[MOST];

static int value(int owner, int index) { return 100 * owner + index + 1; }

/* Fills `mine` with this rank's values, and `all` with zeros. */
static void reset(void) {
    for (int i = 0; i < ROOM; i++) mine[i] = value(rank, i), all[i] = 0;
}

static void gathers(int everyone) {
    int gets = everyone || rank == root;
    void *send = in_place && gets ? MPI_IN_PLACE : mine;
    reset();
    if (in_place) all[rank] = mine[0];
    if (everyone) MPI_Allgather(send, 1, MPI_INT, all, 1, MPI_INT, world);
    else MPI_Gather_c(send, 1, MPI_INT, gets ? all : NULL, 1, gets ? MPI_INT : MPI_DATATYPE_NULL, root, world);
    for (int r = 0; r < size && gets; r++) CHECK(all[r] == value(r, 0));

    reset();
    if (in_place) all[2 * reversed[rank]] = mine[0];
    if (everyone) MPI_Allgatherv(send, 1, MPI_INT, all, ones, reversed, spaced, world);
    else MPI_Gatherv(send, 1, MPI_INT, all, gets ? ones : NULL, reversed, spaced, root, world);
    for (int r = 0; r < size && gets; r++) CHECK(all[2 * reversed[r]] == value(r, 0) && all[2 * r + 1] == 0);
}

static void scatters(void) {
    int stays = in_place && rank == root;
    reset();
    MPI_Scatter(mine, 2, MPI_INT, stays ? MPI_IN_PLACE : all, 2, MPI_INT, root, world);
    CHECK(all[1] == (stays ? 0 : value(root, 2 * rank + 1)));
    MPI_Scatterv(mine, ones, reversed, spaced, stays ? MPI_IN_PLACE : all, 1, MPI_INT, root, world);
    CHECK(all[0] == (stays ? 0 : value(root, 2 * reversed[rank])));
    MPI_Bcast(mine, 2, spaced, root, world);
    CHECK(mine[1] == value(rank, 1) && mine[2] == value(root, 2));
}

/* Resets the buffers, and returns the send buffer of a call whose result goes to `all`. */
static void *input(void) {
    reset();
    if (!in_place) return mine;
    memcpy(all, mine, sizeof all);
    return MPI_IN_PLACE;
}

static void exchanges(void) {
    MPI_Datatype types[MOST];
    MPI_Count counts[MOST];
    MPI_Aint bytes[MOST];
    MPI_Alltoall(input(), 1, MPI_INT, all, 1, MPI_INT, world);
    for (int r = 0; r < size; r++) CHECK(all[r] == value(r, rank));
    MPI_Alltoallv(input(), ones, reversed, spaced, all, ones, reversed, spaced, world);
    for (int r = 0; r < size; r++) CHECK(all[2 * reversed[r]] == value(r, 2 * reversed[rank]));
    for (int r = 0; r < size; r++) types[r] = r % 2 ? spaced : MPI_INT, counts[r] = 1, bytes[r] = 3 * r * sizeof(int);
    MPI_Alltoallw_c(input(), counts, bytes, types, all, counts, bytes, types, world);
    for (int r = 0; r < size; r++) CHECK(all[3 * r] == value(r, 3 * rank));
}

/* The sum of one value over the ranks below `end`. */
static int sum(int end, int index) { return end ? sum(end - 1, index) + value(end - 1, index) : 0; }

static void sums(void) {
    int counts[MOST];
    for (int r = 0; r < size; r++) counts[r] = r % 2;
    void *send = input();
    MPI_Reduce(rank == root ? send : mine, rank == root ? all : NULL, 2, MPI_INT, MPI_SUM, root, world);
    CHECK(rank != root || all[1] == sum(size, 1));
    MPI_Allreduce_c(input(), all, 2, MPI_INT, MPI_SUM, world);
    CHECK(all[1] == sum(size, 1));
    MPI_Scan(input(), all, 2, MPI_INT, MPI_SUM, world);
    CHECK(all[1] == sum(rank + 1, 1));
    MPI_Exscan(input(), all, 2, MPI_INT, MPI_SUM, world);
    CHECK(rank == 0 || all[1] == sum(rank, 1));
    MPI_Reduce_scatter_block(input(), all, 2, MPI_INT, MPI_SUM, world);
    CHECK(all[1] == sum(size, 2 * rank + 1));
    MPI_Reduce_scatter(input(), all, counts, MPI_INT, MPI_SUM, world);
    CHECK(rank % 2 == 0 || all[0] == sum(size, rank / 2));
}

/* Joins decimal digits, which does not commute. */
static void concatenate(void *in, void *inout, int *count, MPI_Datatype *type) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(*type, &lower, &extent);
    for (int i = 0; i < *count; i++) {
        int left = *(int *)((char *)in + i * extent), *right = (int *)((char *)inout + i * extent);
        for (int digits = *right; digits; digits /= 10) left *= 10;
        *right += left;
    }
}

static void nonblocking_calls_outlive_their_type_and_operation(void) {
    int digits[] = {rank + 1, -1, size - rank}, joined[3] = {0}, news = rank, rising = 0, falling = 0;
    MPI_Request requests[3];
    MPI_Datatype type;
    MPI_Op op;
    MPI_Type_dup(spaced, &type);
    MPI_Op_create(concatenate, 0, &op);
    MPI_Iallreduce(digits, joined, 2, type, op, world, &requests[0]);
    MPI_Type_free(&type);
    MPI_Op_free(&op);
    MPI_Ibcast(&news, 1, MPI_INT, size - 1, world, &requests[1]);
    MPI_Ibarrier(world, &requests[2]);
    MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
    for (int r = 0; r < size; r++) rising = 10 * rising + r + 1, falling = 10 * falling + size - r;
    CHECK(joined[0] == rising && joined[1] == 0 && joined[2] == falling && news == size - 1);
}

static void pairs_find_their_owner(void) {
    struct { double value; int owner; } pairs[] = {{rank % 2, rank}, {rank, rank}};
    MPI_Allreduce(MPI_IN_PLACE, pairs, 2, MPI_DOUBLE_INT, MPI_MAXLOC, world);
    CHECK(pairs[0].owner == (size > 1) && pairs[1].value == size - 1 && pairs[1].owner == size - 1);
}

static void bad_arguments_are_refused_before_anything_is_sent(void) {
    MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
    REFUSED(MPI_ERR_ROOT, "", MPI_Bcast(mine, 1, MPI_INT, size, world));
    REFUSED(MPI_ERR_OP, "", MPI_Allreduce(mine, all, 1, MPI_FLOAT, MPI_BAND, world));
    REFUSED(MPI_ERR_COUNT, "", MPI_Allgather(mine, -1, MPI_INT, all, 1, MPI_INT, world));
    REFUSED(MPI_ERR_BUFFER, "MPI_IN_PLACE", MPI_Allreduce(mine, MPI_IN_PLACE, 1, MPI_INT, MPI_SUM, world));
}

int main(void) {
    begin();
    CHECK(size <= MOST);
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    for (int r = 0; r < size; r++) ones[r] = 1, reversed[r] = size - 1 - r;
    for (in_place = 0; in_place < 2; in_place++) {
        variant = in_place ? "in place" : "";
        for (root = 0; root < size; root++) gathers(0), scatters(), sums();
        gathers(1);
        exchanges();
    }
    nonblocking_calls_outlive_their_type_and_operation();
    pairs_find_their_owner();
    bad_arguments_are_refused_before_anything_is_sent();
    return end();
}

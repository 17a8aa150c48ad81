/* Groups, communicators, attributes and Cartesian topologies, on four ranks. */
#include "check.h"

/* The group has these world ranks, written as digits. Frees it. */
static void has_members(MPI_Group group, const char *digits) {
    MPI_Group world;
    int members, ranks[4];
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_size(group, &members);
    CHECK(members == (int)strlen(digits));
    MPI_Group_translate_ranks(group, members, (int[]){0, 1, 2, 3}, world, ranks);
    for (int i = 0; i < members; i++) CHECK(ranks[i] == digits[i] - '0');
    MPI_Group_free(&world);
    MPI_Group_free(&group);
}

/* Likewise for a communicator, which must also carry a collective. */
static void joins(MPI_Comm comm, const char *digits) {
    MPI_Group group;
    char gathered[5] = "";
    MPI_Comm_group(comm, &group);
    has_members(group, digits);
    MPI_Allgather((char[]){'0' + rank}, 1, MPI_CHAR, gathered, 1, MPI_CHAR, comm);
    CHECK(!strcmp(gathered, digits));
    MPI_Comm_free(&comm);
}

static void groups_and_their_communicators(void) {
    MPI_Group world, odd, made;
    MPI_Comm comm;
    int result;
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_range_incl(world, 1, (int[][3]){{3, 0, -2}}, &odd);
    MPI_Group_rank(odd, &result);
    CHECK(result == (rank % 2 ? rank == 1 : MPI_UNDEFINED));
    has_members((MPI_Group_excl(world, 2, (int[]){2, 0}, &made), made), "13");
    has_members((MPI_Group_range_excl(world, 1, (int[][3]){{1, 2, 1}}, &made), made), "03");
    has_members((MPI_Group_intersection(odd, world, &made), made), "31");
    has_members((MPI_Group_difference(world, odd, &made), made), "02");
    MPI_Group_difference(odd, world, &made);
    CHECK(made == MPI_GROUP_EMPTY);
    MPI_Group_union(odd, world, &made);
    MPI_Group_compare(made, world, &result);
    CHECK(result == MPI_SIMILAR);
    has_members(made, "3102");

    MPI_Comm_create(MPI_COMM_WORLD, odd, &comm);
    rank % 2 ? joins(comm, "31") : CHECK(comm == MPI_COMM_NULL);
    if (rank % 2) joins((MPI_Comm_create_group(MPI_COMM_WORLD, odd, 5, &comm), comm), "31");
    MPI_Comm_split(MPI_COMM_WORLD, rank ? 7 : MPI_UNDEFINED, -rank, &comm);
    rank ? joins(comm, "321") : CHECK(comm == MPI_COMM_NULL);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_compare(comm, MPI_COMM_WORLD, &result);
    CHECK(result == MPI_CONGRUENT);
    joins(comm, "0123");
    MPI_Group_free(&odd);
    MPI_Group_free(&world);
}

static void an_intercommunicator_carries_messages_and_merges(void) {
    MPI_Comm half, both, merged;
    MPI_Group remote;
    MPI_Status status;
    int flag, theirs;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, 0, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - rank % 2, 9, &both);
    MPI_Comm_test_inter(both, &flag);
    MPI_Comm_remote_size(both, &theirs);
    CHECK(flag && theirs == 2);
    MPI_Comm_remote_group(both, &remote);
    has_members(remote, rank % 2 ? "02" : "13");
    MPI_Sendrecv(&rank, 1, MPI_INT, rank / 2, 0, &theirs, 1, MPI_INT, MPI_ANY_SOURCE, 0, both, &status);
    CHECK(theirs == (rank ^ 1) && status.MPI_SOURCE == rank / 2);
    MPI_Intercomm_merge(both, rank % 2 == 0, &merged);
    joins(merged, "1302");
    MPI_Comm_free(&both);
    MPI_Comm_free(&half);
}

static char deleted[16];

static int copy_doubled(MPI_Comm comm, int key, void *extra, void *in, void *out, int *flag) {
    *(intptr_t *)out = 2 * (intptr_t)in;
    *flag = 1;
    return MPI_SUCCESS;
}

static int note_deletion(MPI_Comm comm, int key, void *value, void *log) {
    *strchr(log, 0) = '0' + (intptr_t)value;
    return MPI_SUCCESS;
}

static intptr_t attribute(MPI_Comm comm, int key) {
    intptr_t value;
    int found;
    MPI_Comm_get_attr(comm, key, &value, &found);
    return found ? value : -1;
}

static void attributes_are_copied_and_deleted(void) {
    MPI_Comm first, second;
    int keys[3];
    MPI_Comm_create_keyval(copy_doubled, note_deletion, &keys[0], deleted);
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, note_deletion, &keys[1], deleted);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, note_deletion, &keys[2], deleted);
    MPI_Comm_dup(MPI_COMM_WORLD, &first);
    MPI_Comm_set_attr(first, keys[0], (void *)1);
    for (intptr_t i = 0; i < 3; i++) MPI_Comm_set_attr(first, keys[i], (void *)(3 + i));
    MPI_Comm_dup(first, &second);
    CHECK(attribute(second, keys[0]) == 6 && attribute(second, keys[1]) == 4 && attribute(second, keys[2]) == -1);
    MPI_Comm_delete_attr(second, keys[1]);
    for (int i = 0; i < 3; i++) MPI_Comm_free_keyval(&keys[i]);
    MPI_Comm_free(&second);
    MPI_Comm_free(&first);
    CHECK(!strcmp(deleted, "146543") && keys[0] == MPI_KEYVAL_INVALID);
    CHECK(*(int *)attribute(MPI_COMM_WORLD, MPI_TAG_UB) >= 32767 && *(int *)attribute(MPI_COMM_WORLD, MPI_APPNUM) == 0);
}

static void a_grid_has_neighbours_and_subgrids(void) {
    MPI_Comm grid, copy, column;
    int dims[3] = {0, 1, 0}, periods[3], coords[3], found, from, to;
    MPI_Dims_create(size, 3, dims);
    CHECK(dims[0] == 2 && dims[1] == 1 && dims[2] == 2);
    MPI_Cart_create(MPI_COMM_WORLD, 3, dims, (int[]){0, 0, 1}, 0, &copy);
    MPI_Comm_dup(copy, &grid);
    MPI_Comm_free(&copy);
    MPI_Topo_test(grid, &found);
    MPI_Cart_get(grid, 3, dims, periods, coords);
    CHECK(found == MPI_CART && !periods[0] && periods[2] && coords[0] == rank / 2 && coords[2] == rank % 2);
    MPI_Cart_rank(grid, (int[]){1, 0, -1}, &found);
    CHECK(found == 3);
    MPI_Cart_shift(grid, 0, 1, &from, &to);
    CHECK(rank < 2 ? from == MPI_PROC_NULL && to == rank + 2 : from == rank - 2 && to == MPI_PROC_NULL);
    MPI_Cart_shift(grid, 2, -3, &from, &to);
    CHECK(from == (rank ^ 1) && to == from);
    MPI_Cart_sub(grid, (int[]){1, 1, 0}, &column);
    MPI_Cartdim_get(column, &found);
    CHECK(found == 2);
    joins(column, rank % 2 ? "13" : "02");
    MPI_Comm_free(&grid);
    MPI_Cart_create(MPI_COMM_WORLD, 1, (int[]){3}, (int[]){0}, 0, &grid);
    rank < 3 ? joins(grid, "012") : CHECK(grid == MPI_COMM_NULL);

    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    REFUSED(MPI_ERR_TOPOLOGY, "", MPI_Cartdim_get(MPI_COMM_WORLD, &found));
    REFUSED(MPI_ERR_DIMS, "", MPI_Dims_create(7, 2, (int[]){2, 0}));
}

int main(void) {
    begin();
    CHECK(size == 4);
    groups_and_their_communicators();
    an_intercommunicator_carries_messages_and_merges();
    attributes_are_copied_and_deleted();
    a_grid_has_neighbours_and_subgrids();
    return end();
}

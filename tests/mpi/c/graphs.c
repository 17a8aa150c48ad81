/* Graph topologies, and communicators made from groups alone. Every rank draws the same random graph, and so
 * knows what it must be told. */
#include "check.h"

enum { MOST = 40 };
static const MPI_Comm world = MPI_COMM_WORLD;

/* One end of the edges of this rank. */
typedef struct {
    int degree, ranks[MOST], weights[MOST];
} Side;

static void add(Side *side, int peer, int weight) {
    side->ranks[side->degree] = peer;
    side->weights[side->degree++] = weight;
}

/* Only the duplicate is left. */
static void replace_by_duplicate(MPI_Comm *comm, int expected) {
    MPI_Comm copy;
    int kind;
    MPI_Comm_dup(*comm, &copy);
    CHECK(MPI_Comm_disconnect(comm) == MPI_SUCCESS && *comm == MPI_COMM_NULL);
    MPI_Topo_test(*comm = copy, &kind);
    CHECK(kind == expected);
}

static void has_sides(MPI_Comm comm, const Side expected[2], int is_weighted) {
    Side found[2] = {0};
    int flag;
    replace_by_duplicate(&comm, MPI_DIST_GRAPH);
    MPI_Dist_graph_neighbors_count(comm, &found[0].degree, &found[1].degree, &flag);
    MPI_Dist_graph_neighbors(comm, MOST, found[0].ranks, found[0].weights, MOST, found[1].ranks, found[1].weights);
    CHECK(flag == is_weighted);
    for (int side = 0; side < 2; side++) {
        CHECK(found[side].degree == expected[side].degree && !memcmp(found[side].ranks, expected[side].ranks, sizeof found->ranks));
        for (int i = 0; i < MOST; i++) CHECK(found[side].weights[i] == (is_weighted ? expected[side].weights[i] : 0));
    }
    /* A short array gets the first ones. */
    int first[2] = {0, -1};
    MPI_Dist_graph_neighbors(comm, 1, first, MPI_UNWEIGHTED, 0, NULL, MPI_UNWEIGHTED);
    CHECK(first[0] == expected[0].ranks[0] && first[1] == -1);
    MPI_Comm_free(&comm);
}

static int *weights_of(Side *side, int is_weighted) {
    return !is_weighted ? MPI_UNWEIGHTED : side->degree ? side->weights : MPI_WEIGHTS_EMPTY;
}

/* Any rank names any edge, with loops and repeats. */
static void a_distributed_graph_reaches_both_ends(int seed) {
    int is_weighted = seed % 2, n = 0, sources[MOST], degrees[MOST];
    Side named = {0}, sides[2] = {0};
    MPI_Comm comm;
    srand(seed);
    for (int author = 0; author < size; author++)
        for (int entries = rand() % 3; entries--;) {
            int from = rand() % size, degree = rand() % 4;
            if (author == rank) sources[n] = from, degrees[n++] = degree;
            while (degree--) {
                int to = rand() % size, weight = rand() % 100;
                if (author == rank) add(&named, to, weight);
                if (to == rank) add(&sides[0], from, weight);
                if (from == rank) add(&sides[1], to, weight);
            }
        }
    MPI_Dist_graph_create(world, n, sources, degrees, named.ranks, weights_of(&named, is_weighted), MPI_INFO_NULL, 1, &comm);
    has_sides(comm, sides, is_weighted);
    MPI_Dist_graph_create_adjacent(world, sides[0].degree, sides[0].ranks, weights_of(&sides[0], is_weighted),
                                   sides[1].degree, sides[1].ranks, weights_of(&sides[1], is_weighted), MPI_INFO_NULL, 1, &comm);
    has_sides(comm, sides, is_weighted);
}

/* Node i has i edges, and the last rank is left out. */
static void a_graph_is_known_whole(void) {
    int nodes = size - 1, index[MOST], edges[MOST], total = 0, found[2][MOST], count, mapped;
    MPI_Comm comm;
    for (int node = 0; node < nodes; index[node++] = total)
        for (int i = 0; i < node; i++) edges[total++] = (node + 2 * i) % nodes;
    MPI_Graph_map(world, nodes, index, edges, &mapped);
    MPI_Graph_create(world, nodes, index, edges, 1, &comm);
    CHECK(mapped == (rank < nodes ? rank : MPI_UNDEFINED) && (comm != MPI_COMM_NULL) == (rank < nodes));
    if (rank >= nodes) return;
    replace_by_duplicate(&comm, MPI_GRAPH);
    MPI_Graphdims_get(comm, &found[0][0], &found[1][0]);
    CHECK(found[0][0] == nodes && found[1][0] == total);
    MPI_Graph_get(comm, MOST, MOST, found[0], found[1]);
    CHECK(!memcmp(found[0], index, nodes * sizeof(int)) && !memcmp(found[1], edges, total * sizeof(int)));
    for (int node = 0; node < nodes; node++) {
        MPI_Graph_neighbors_count(comm, node, &count);
        MPI_Graph_neighbors(comm, node, count, found[0]);
        CHECK(count == node && !memcmp(found[0], &edges[index[node] - node], node * sizeof(int)));
    }
    REFUSED(MPI_ERR_RANK, "rank is -5", MPI_Graph_neighbors_count(comm, -5, &count));
    REFUSED(MPI_ERR_TOPOLOGY, "no Cartesian", MPI_Cartdim_get(comm, &count));
    REFUSED(MPI_ERR_TOPOLOGY, "no distributed graph", MPI_Dist_graph_neighbors_count(comm, &count, &count, &count));
    MPI_Comm_free(&comm);
}

static void groups_need_no_parent(void) {
    MPI_Group all, halves[2];
    MPI_Comm half, comm;
    MPI_Errhandler handler;
    int sum, likeness, own = rank % 2;
    MPI_Comm_group(world, &all);
    for (int odd = 0; odd < 2; odd++) MPI_Group_range_incl(all, 1, (int[][3]){{odd, size - 1, 2}}, &halves[odd]);
    MPI_Comm_split(world, own, 0, &half);
    MPI_Comm_create_from_group(halves[own], "half", MPI_INFO_NULL, MPI_ERRORS_ABORT, &comm);
    MPI_Comm_compare(half, comm, &likeness);
    MPI_Comm_get_errhandler(comm, &handler);
    CHECK(likeness == MPI_CONGRUENT && handler == MPI_ERRORS_ABORT);
    REFUSED(MPI_ERR_GROUP, "the caller", MPI_Comm_create_from_group(halves[!own], "", MPI_INFO_NULL, handler, &comm));
    MPI_Intercomm_create_from_groups(halves[own], !own, halves[!own], own, "both", MPI_INFO_NULL, handler, &comm);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm);
    for (int other = !own; other < size; other += 2) sum -= other;
    CHECK(sum == 0);
    MPI_Intercomm_create_from_groups(halves[own], 0, MPI_GROUP_EMPTY, 0, "none", MPI_INFO_NULL, handler, &comm);
    CHECK(comm == MPI_COMM_NULL);
}

static void mistakes_are_named(void) {
    const int zero[] = {0}, one[] = {1}, far[] = {99}, negative[] = {-1};
    MPI_Comm comm = world;
    MPI_Info none = MPI_INFO_NULL;
    int count;
    REFUSED(MPI_ERR_COMM, "predefined", MPI_Comm_disconnect(&comm));
    REFUSED(MPI_ERR_TOPOLOGY, "no graph", MPI_Graphdims_get(world, &count, &count));
    REFUSED(MPI_ERR_ARG, "nnodes is 99", MPI_Graph_create(world, 99, one, zero, 0, &comm));
    REFUSED(MPI_ERR_ARG, "index[0] is -1", MPI_Graph_create(world, 1, negative, zero, 0, &comm));
    REFUSED(MPI_ERR_RANK, "edges[0] is 1", MPI_Graph_create(world, 1, one, one, 0, &comm));
    REFUSED(MPI_ERR_RANK, "destinations[0] is 99", MPI_Dist_graph_create(world, 1, zero, one, far, one, none, 0, &comm));
    REFUSED(MPI_ERR_ARG, "degree is -1", MPI_Dist_graph_create(world, 1, zero, negative, zero, one, none, 0, &comm));
    REFUSED(MPI_ERR_ARG, "weights[0] is -1", MPI_Dist_graph_create(world, 1, zero, one, zero, negative, none, 0, &comm));
    REFUSED(MPI_ERR_ARG, "MPI_WEIGHTS_EMPTY", MPI_Dist_graph_create(world, 1, zero, one, zero, MPI_WEIGHTS_EMPTY, none, 0, &comm));
    REFUSED(MPI_ERR_RANK, "sources[0] is 99", MPI_Dist_graph_create_adjacent(world, 1, far, one, 1, zero, one, none, 0, &comm));
    REFUSED(MPI_ERR_ARG, "only one", MPI_Dist_graph_create_adjacent(world, 1, zero, one, 1, zero, MPI_UNWEIGHTED, none, 0, &comm));
}

int main(void) {
    begin();
    for (int seed = 1; seed <= 12; seed++) a_distributed_graph_reaches_both_ends(seed);
    MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
    a_graph_is_known_whole();
    if (size > 2) groups_need_no_parent();
    mistakes_are_named();
    return end();
}

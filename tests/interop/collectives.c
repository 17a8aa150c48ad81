/* Random collectives in every form: collectives SEED BATCHES.
 *
 * A batch is a few calls on communicators of every kind. They run one by one, then all at once, and then twice as
 * persistent requests, which each rank starts in its own order. All forms must leave the same bytes. Rank 0 prints
 * the library's name, and then a digest of each call, which every library must agree on. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST = 16, BATCH = 4, COMMS = 7 };
enum form { BLOCKING, NONBLOCKING, PERSISTENT };
/* Intercommunicators have those before SCAN, and topologies those from NEIGHBOR_ALLGATHER on too. */
#define KINDS(X) \
    X(BARRIER) X(BCAST) X(GATHER) X(GATHERV) X(SCATTER) X(SCATTERV) X(ALLGATHER) X(ALLGATHERV) X(ALLTOALL) \
    X(ALLTOALLV) X(ALLTOALLW) X(REDUCE) X(ALLREDUCE) X(REDUCE_SCATTER) X(REDUCE_SCATTER_BLOCK) X(SCAN) X(EXSCAN) \
    X(NEIGHBOR_ALLGATHER) X(NEIGHBOR_ALLGATHERV) X(NEIGHBOR_ALLTOALL) X(NEIGHBOR_ALLTOALLV) X(NEIGHBOR_ALLTOALLW)
#define MEMBER(name) name,
#define TEXT(name) #name,
enum kind { KINDS(MEMBER) };
static const char *const kind_names[] = {KINDS(TEXT)};

/* A communicator. Its neighbours are its topology's; the others are the ranks that it sends to. */
struct place {
    const char *name;
    MPI_Comm comm;
    int rank, size, side, peers, peer_ids[MOST];
    int has_topology, in, out, source_ids[MOST], destination_ids[MOST];
};

/* One buffer of a call, with the arguments that describe its blocks. */
struct blocks {
    unsigned *data;
    int length, counts[MOST], places[MOST], byte_places[MOST];
    MPI_Aint addresses[MOST];
    MPI_Datatype type, types[MOST];
};

struct call {
    const struct place *at;
    enum kind kind;
    int count, root, in_place;
    MPI_Op op;
    struct blocks send, recv;
};

static int me, all;
static uint64_t state;
static MPI_Datatype spaced;
static MPI_Op composition;

static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 31) * 0x9e3779b97f4a7c15u;
    return x ^ x >> 29;
}

/* All ranks draw the same numbers. */
static int below(int limit) { return (int)(mix(mix(++state)) % (uint64_t)limit); }

/* Each number is a map x -> a * x + b of 16 bits, which do not commute. */
static void compose(void *left, void *right, int *count, MPI_Datatype *type) {
    unsigned *f = left, *g = right;
    (void)type;
    for (int i = 0; i < *count; i++) g[i] = (f[i] >> 16) * (g[i] >> 16) << 16 | (((f[i] >> 16) * g[i] + f[i]) & 0xffff);
}

static void identify(MPI_Group group, int count, const int *ranks, int *ids) {
    MPI_Group world;
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_translate_ranks(group, count, ranks, world, ids);
    MPI_Group_free(&world);
}

static struct place place_of(const char *name, MPI_Comm comm, int side) {
    struct place at = {.name = name, .comm = comm, .side = side};
    int ranks[MOST], sources[MOST], destinations[MOST], topology, weighted;
    MPI_Group group;
    MPI_Comm_rank(comm, &at.rank);
    MPI_Comm_size(comm, &at.size);
    side < 0 ? MPI_Comm_group(comm, &group) : MPI_Comm_remote_group(comm, &group);
    MPI_Group_size(group, &at.peers);
    for (int i = 0; i < MOST; i++) ranks[i] = i;
    identify(group, at.peers, ranks, at.peer_ids);
    MPI_Topo_test(comm, &topology);
    if (topology == MPI_CART) {
        MPI_Cartdim_get(comm, &at.in);
        for (int i = 0; i < at.in; i++) MPI_Cart_shift(comm, i, 1, &sources[2 * i], &sources[2 * i + 1]);
        at.out = at.in *= 2;
        memcpy(destinations, sources, sizeof sources);
    } else if (topology == MPI_GRAPH) {
        MPI_Graph_neighbors_count(comm, at.rank, &at.in);
        MPI_Graph_neighbors(comm, at.rank, at.out = at.in, sources);
        memcpy(destinations, sources, sizeof sources);
    } else if (topology == MPI_DIST_GRAPH) {
        MPI_Dist_graph_neighbors_count(comm, &at.in, &at.out, &weighted);
        MPI_Dist_graph_neighbors(comm, at.in, sources, ranks, at.out, destinations, ranks);
    }
    at.has_topology = topology != MPI_UNDEFINED;
    identify(group, at.in, sources, at.source_ids);
    identify(group, at.out, destinations, at.destination_ids);
    MPI_Group_free(&group);
    return at;
}

static int make_places(struct place *places) {
    int dims[3] = {0, 0, 0}, periods[3] = {1, 0, 1}, ends[MOST], edges[2 * MOST], ones[MOST], count = 0;
    int sources[MOST], destinations[MOST], in = 0, out = 0;
    MPI_Comm comm, half, inter;
    MPI_Request request;
    MPI_Comm_idup(MPI_COMM_WORLD, &comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    places[count++] = place_of("world", comm, -1);
    MPI_Comm_split(MPI_COMM_WORLD, 0, me % 2 * all - me, &comm);
    places[count++] = place_of("shuffled", comm, -1);
    MPI_Dims_create(all, 3, dims);
    MPI_Cart_create(MPI_COMM_WORLD, 3, dims, periods, 0, &comm);
    places[count++] = place_of("grid", comm, -1);
    for (int i = 0; i < all; i++) {
        edges[2 * i] = (i + 1) % all, edges[2 * i + 1] = (i + all - 1) % all, ends[i] = 2 * i + 2, ones[i] = 1;
        for (int j = 0; j < all; j++) {
            if (below(2)) continue;
            if (i == me) destinations[out++] = j;
            if (j == me) sources[in++] = i;
        }
    }
    MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, in, sources, ones, out, destinations, ones, MPI_INFO_NULL, 0, &comm);
    places[count++] = place_of("digraph", comm, -1);
    if (all > 2) {
        MPI_Graph_create(MPI_COMM_WORLD, all, ends, edges, 0, &comm);
        places[count++] = place_of("ring", comm, -1);
    }
    if (all > 1) {
        int side = me % 3 == 1;
        MPI_Comm_split(MPI_COMM_WORLD, side, 0, &half);
        MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, !side, 0, &inter);
        MPI_Comm_idup(inter, &comm, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        places[count++] = place_of("inter", comm, side);
        MPI_Comm_free(&half);
        /* Not by splitting the first, after which an allgather hangs in MPICH 5.0. */
        MPI_Comm_split(MPI_COMM_WORLD, side, -me, &half);
        MPI_Intercomm_create(half, places[count - 1].size - 1, MPI_COMM_WORLD, !side, 0, &comm);
        places[count++] = place_of("reversed inter", comm, side);
        MPI_Comm_free(&inter);
        MPI_Comm_free(&half);
    }
    return count;
}

/* Lays out blocks of these counts from the last to the first, with gaps. Neighbouring ranks differ in their types. */
static void lay_out(struct blocks *it, int blocks, const int *counts, int has_gaps) {
    int stride = has_gaps ? 2 : 1, next = 0;
    it->type = has_gaps ? spaced : MPI_UNSIGNED;
    for (int i = blocks - 1; i >= 0; next += counts[i--] + 1) {
        it->counts[i] = counts[i], it->places[i] = next, it->types[i] = i % 2 ? it->type : MPI_UNSIGNED;
        it->addresses[i] = it->byte_places[i] = next * stride * (int)sizeof(unsigned);
    }
}

static struct call draw(const struct place *places, int count) {
    struct call it = {.at = &places[below(count)]};
    const struct place *at = it.at;
    int is_inter = at->side >= 0, sent[MOST], received[MOST], salt = below(1000), root_side = below(2), root = below(720);
    it.kind = at->has_topology && below(4) ? NEIGHBOR_ALLGATHER + below(5) : below(is_inter ? SCAN : NEIGHBOR_ALLGATHER);
    it.count = below(4) ? below(20) : below(40000) >> below(6);
    it.op = (MPI_Op[]){MPI_SUM, MPI_MAX, MPI_BXOR, composition}[below(4)];
    it.root = root_side != at->side ? root % at->peers : root % at->size == at->rank ? MPI_ROOT : MPI_PROC_NULL;
    int is_rooted = (it.kind >= GATHER && it.kind <= SCATTERV) || it.kind == REDUCE;
    it.in_place = below(3) == 0 && !is_inter && it.kind < NEIGHBOR_ALLGATHER && (!is_rooted || it.root == at->rank);

    int among_neighbours = it.kind >= NEIGHBOR_ALLGATHER;
    int by_pair = it.kind == ALLTOALLV || it.kind == ALLTOALLW || it.kind >= NEIGHBOR_ALLTOALLV;
    int out = among_neighbours ? at->out : at->peers, in = among_neighbours ? at->in : at->peers;
    const int *to = among_neighbours ? at->destination_ids : at->peer_ids, *from = among_neighbours ? at->source_ids : to;
    /* The count of a pair is the same both ways, as it must be in place. */
#define COUNT(id) (int)(mix((uint64_t)(salt + (id) + (by_pair ? me : 0))) % 4 * (uint64_t)it.count / 3)
    for (int i = 0; i < out; i++) sent[i] = to[i] < 0 ? 0 : COUNT(to[i]);
    for (int i = 0; i < in; i++) received[i] = from[i] < 0 ? 0 : COUNT(from[i]);
    int has_gaps = below(2) && (it.kind < REDUCE || among_neighbours);
    lay_out(&it.send, out, sent, has_gaps && me % 2);
    lay_out(&it.recv, in, received, has_gaps && me % 3 != 1);
    it.send.length = it.recv.length = 2 * (it.count + 1) * (all < 6 ? 6 : all);
    if (it.kind == GATHERV || it.kind == SCATTERV || it.kind == ALLGATHERV || it.kind == NEIGHBOR_ALLGATHERV) it.count = COUNT(me);
    /* Both sides of an intercommunicator must reduce as many elements. */
    if (it.kind == REDUCE_SCATTER_BLOCK && is_inter) it.count = it.count / all * at->peers;
    for (int i = 0; it.kind == REDUCE_SCATTER && i < at->size; i++)
        it.recv.counts[i] = it.count * (i + 1) * (i + 1) / (at->size * at->size) - it.count * i * i / (at->size * at->size);
    it.send.data = malloc(sizeof(unsigned) * (size_t)it.send.length);
    it.recv.data = malloc(sizeof(unsigned) * (size_t)it.recv.length);
    return it;
}

static void fill(struct call *it, unsigned salt) {
    for (int i = 0; i < it->send.length; i++) {
        it->send.data[i] = (salt + (unsigned)(me * 1000003 + i)) * 2654435761u | 1 << 16;
        it->recv.data[i] = ~it->send.data[i] | 1 << 16;
    }
}

/* Of the bytes that MPI defines after the call. */
static uint64_t digest(const struct call *it) {
    int length = it->recv.length;
    uint64_t hash = (uint64_t)me;
    if (it->in_place && it->kind == REDUCE_SCATTER) length = it->recv.counts[it->at->rank];
    if (it->in_place && it->kind == REDUCE_SCATTER_BLOCK) length = it->count;
    if (it->kind == EXSCAN && it->at->rank == 0) length = 0;
    for (int i = 0; i < it->send.length; i++) hash = hash * 1099511628211u + it->send.data[i];
    for (int i = 0; i < length; i++) hash = hash * 1099511628211u + it->recv.data[i];
    return mix(hash);
}

#define CALL(Name, name, ...) \
    (form == BLOCKING      ? MPI_##Name(__VA_ARGS__) \
     : form == NONBLOCKING ? MPI_I##name(__VA_ARGS__, request) \
                           : MPI_##Name##_init(__VA_ARGS__, MPI_INFO_NULL, request))

static int issue(const struct call *it, enum form form, MPI_Request *request) {
    const struct blocks *s = &it->send, *r = &it->recv;
    void *send = it->in_place ? MPI_IN_PLACE : s->data, *recv = r->data, *mine = it->in_place ? MPI_IN_PLACE : recv;
    int n = it->count, root = it->root;
    MPI_Comm comm = it->at->comm;
    switch (it->kind) {
    case BARRIER: return CALL(Barrier, barrier, comm);
    case BCAST: return CALL(Bcast, bcast, recv, n, r->type, root, comm);
    case GATHER: return CALL(Gather, gather, send, n, s->type, recv, n, r->type, root, comm);
    case GATHERV: return CALL(Gatherv, gatherv, send, n, s->type, recv, r->counts, r->places, r->type, root, comm);
    case SCATTER: return CALL(Scatter, scatter, s->data, n, s->type, mine, n, r->type, root, comm);
    case SCATTERV: return CALL(Scatterv, scatterv, s->data, s->counts, s->places, s->type, mine, n, r->type, root, comm);
    case ALLGATHER: return CALL(Allgather, allgather, send, n, s->type, recv, n, r->type, comm);
    case ALLGATHERV: return CALL(Allgatherv, allgatherv, send, n, s->type, recv, r->counts, r->places, r->type, comm);
    case ALLTOALL: return CALL(Alltoall, alltoall, send, n, s->type, recv, n, r->type, comm);
    case ALLTOALLV:
        return CALL(Alltoallv, alltoallv, send, s->counts, s->places, s->type, recv, r->counts, r->places, r->type, comm);
    case ALLTOALLW:
        return CALL(Alltoallw, alltoallw, send, s->counts, s->byte_places, s->types, recv, r->counts, r->byte_places, r->types, comm);
    case REDUCE: return CALL(Reduce, reduce, send, recv, n, MPI_UNSIGNED, it->op, root, comm);
    case ALLREDUCE: return CALL(Allreduce, allreduce, send, recv, n, MPI_UNSIGNED, it->op, comm);
    case REDUCE_SCATTER: return CALL(Reduce_scatter, reduce_scatter, send, recv, r->counts, MPI_UNSIGNED, it->op, comm);
    case REDUCE_SCATTER_BLOCK: return CALL(Reduce_scatter_block, reduce_scatter_block, send, recv, n, MPI_UNSIGNED, it->op, comm);
    case SCAN: return CALL(Scan, scan, send, recv, n, MPI_UNSIGNED, it->op, comm);
    case EXSCAN: return CALL(Exscan, exscan, send, recv, n, MPI_UNSIGNED, it->op, comm);
    case NEIGHBOR_ALLGATHER: return CALL(Neighbor_allgather, neighbor_allgather, send, n, s->type, recv, n, r->type, comm);
    case NEIGHBOR_ALLGATHERV:
        return CALL(Neighbor_allgatherv, neighbor_allgatherv, send, n, s->type, recv, r->counts, r->places, r->type, comm);
    case NEIGHBOR_ALLTOALL: return CALL(Neighbor_alltoall, neighbor_alltoall, send, n, s->type, recv, n, r->type, comm);
    case NEIGHBOR_ALLTOALLV:
        return CALL(Neighbor_alltoallv, neighbor_alltoallv, send, s->counts, s->places, s->type, recv, r->counts, r->places, r->type, comm);
    default:
        return CALL(Neighbor_alltoallw, neighbor_alltoallw, send, s->counts, s->addresses, s->types, recv, r->counts, r->addresses, r->types, comm);
    }
}

static void compare(const struct call *calls, const uint64_t *expected, const char *form) {
    for (int i = 0; i < BATCH; i++) {
        if (digest(&calls[i]) == expected[i]) continue;
        fprintf(stderr, "rank %d: the %s %s on %s differs from the blocking one\n", me, form, kind_names[calls[i].kind], calls[i].at->name);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void play(const struct place *places, int count) {
    struct call calls[BATCH];
    MPI_Request requests[BATCH];
    uint64_t digests[2][BATCH], sums[BATCH];
    for (int i = 0; i < BATCH; i++) {
        calls[i] = draw(places, count);
        for (unsigned salt = 0; salt < 2; salt++) {
            fill(&calls[i], salt);
            issue(&calls[i], BLOCKING, NULL);
            digests[salt][i] = digest(&calls[i]);
        }
    }
    for (int i = 0; i < BATCH; i++) fill(&calls[i], 0), issue(&calls[i], NONBLOCKING, &requests[i]);
    MPI_Waitall(BATCH, requests, MPI_STATUSES_IGNORE);
    compare(calls, digests[0], "nonblocking");
    for (int i = 0; i < BATCH; i++) issue(&calls[i], PERSISTENT, &requests[i]);
    for (unsigned salt = 0; salt < 2; salt++) {
        for (int i = 0; i < BATCH; i++) fill(&calls[i], salt);
        for (int i = 0; i < BATCH; i++) MPI_Start(&requests[(i + me) % BATCH]);
        MPI_Waitall(BATCH, requests, MPI_STATUSES_IGNORE);
        compare(calls, digests[salt], "persistent");
    }
    MPI_Reduce(digests[0], sums, BATCH, MPI_UINT64_T, MPI_SUM, 0, MPI_COMM_WORLD);
    for (int i = 0; i < BATCH; i++) {
        if (me == 0) printf(" %s of %d on %s: %016llx\n", kind_names[calls[i].kind], calls[i].count, calls[i].at->name, (unsigned long long)sums[i]);
        MPI_Request_free(&requests[i]);
        free(calls[i].send.data);
        free(calls[i].recv.data);
    }
}

int main(int argc, char **argv) {
    char library[MPI_MAX_LIBRARY_VERSION_STRING];
    struct place places[COMMS];
    int length;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &all);
    if (argc != 3 || all > MOST) MPI_Abort(MPI_COMM_WORLD, 2);
    state = mix(strtoull(argv[1], NULL, 10));
    MPI_Get_library_version(library, &length);
    if (me == 0) puts(strtok(library, " "));
    MPI_Type_create_resized(MPI_UNSIGNED, 0, 2 * sizeof(unsigned), &spaced);
    MPI_Type_commit(&spaced);
    MPI_Op_create(compose, 0, &composition);
    int count = make_places(places);
    for (int batch = atoi(argv[2]); batch > 0; batch--) play(places, count);
    while (count > 0) MPI_Comm_free(&places[--count].comm);
    MPI_Op_free(&composition);
    MPI_Type_free(&spaced);
    return MPI_Finalize();
}

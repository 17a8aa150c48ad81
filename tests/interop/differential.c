/* Builds random datatypes, and prints what the library says about them and does with them.
 * Two libraries with the standard ABI must print the same.
 *
 *   mpiexec -n 2 differential SEED TYPES
 *
 * No type covers a byte twice, so each may be the target of a transfer. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ARENA = 1 << 18, MIDDLE = ARENA / 2, MOST = 4, DEPTH = 3 };

static int rank;
static uint64_t state;
/* The type of every element, or MPI_DATATYPE_NULL for a mixture. */
static MPI_Datatype element;
static _Alignas(16) unsigned char local[ARENA], packed[ARENA], fetched[ARENA];
static unsigned char *exposed;
static char recipe[1 << 14];

static int below(int limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % limit;
}

static unsigned digest(const unsigned char *bytes, size_t length) {
    unsigned sum = 2166136261u;
    while (length--) sum = (sum ^ *bytes++) * 16777619u;
    return sum;
}

static void scribble(unsigned char *bytes, int salt) {
    for (int i = 0; i < ARENA; i++) bytes[i] = (i * 7 + i / 251 + salt * 13 + rank) % 61;
}

static void release(MPI_Datatype type) {
    MPI_Count lengths[4];
    int combiner;
    MPI_Type_get_envelope_c(type, &lengths[0], &lengths[1], &lengths[2], &lengths[3], &combiner);
    if (combiner != MPI_COMBINER_NAMED) MPI_Type_free(&type);
}

static MPI_Datatype random_type(int depth);

/* Libraries differ in how they pad a struct of resized fields, so structs get explicit bounds. */
static MPI_Datatype random_struct(int depth) {
    int count = 1 + below(MOST), lengths[MOST];
    MPI_Aint starts[MOST], end = 0, lower, extent;
    MPI_Datatype fields[MOST], type, bounded;
    for (int i = 0; i < count; i++) {
        fields[i] = random_type(depth - 1);
        lengths[i] = 1 + below(2);
        MPI_Type_get_extent(fields[i], &lower, &extent);
        starts[i] = end + 8 * below(3) - lower / 8 * 8 + 8;
        end = (starts[i] + lower + lengths[i] * extent + 7) / 8 * 8;
    }
    MPI_Type_create_struct(count, lengths, starts, fields, &type);
    MPI_Type_create_resized(type, 0, end, &bounded);
    MPI_Type_free(&type);
    for (int i = 0; i < count; i++) release(fields[i]);
    return bounded;
}

static MPI_Datatype random_array(MPI_Datatype inner, int distributed) {
    int axes = 1 + below(2), order = below(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN, ranks = 1;
    int sizes[2], parts[2], starts[2], kinds[2], blocks[2], grid[2];
    MPI_Datatype type;
    for (int i = 0; i < axes; i++) {
        sizes[i] = 4 + below(2);
        parts[i] = 1 + below(sizes[i]);
        starts[i] = below(sizes[i] - parts[i] + 1);
        kinds[i] = below(2) ? MPI_DISTRIBUTE_BLOCK : MPI_DISTRIBUTE_CYCLIC;
        blocks[i] = kinds[i] == MPI_DISTRIBUTE_CYCLIC && below(2) ? 2 : MPI_DISTRIBUTE_DFLT_DARG;
        ranks *= grid[i] = 1 + below(2);
    }
    if (distributed) MPI_Type_create_darray(ranks, below(ranks), axes, sizes, kinds, blocks, grid, order, inner, &type);
    else MPI_Type_create_subarray(axes, sizes, parts, starts, order, inner, &type);
    return type;
}

static MPI_Datatype random_type(int depth) {
    static const MPI_Datatype mixture[] = {MPI_CHAR, MPI_SHORT, MPI_INT, MPI_INT64_T, MPI_FLOAT, MPI_DOUBLE, MPI_BYTE};
    if (depth == 0 || below(8) == 0) return element == MPI_DATATYPE_NULL ? mixture[below(7)] : element;
    int kind = below(13);
    if (kind >= 11) return random_struct(depth);

    MPI_Datatype inner = random_type(depth - 1), type;
    MPI_Aint lower, extent, bytes[MOST];
    MPI_Type_get_extent(inner, &lower, &extent);
    int count = 1 + below(MOST), length = 1 + below(3), stride = length + below(3), lengths[MOST], starts[MOST];
    if (below(3) == 0) stride = -stride;
    for (int i = 0, turn = below(count); i < count; i++) {
        lengths[i] = i ? below(length + 1) : length;
        starts[i] = ((i + turn) % count - 1) * (length + 1) + below(2);
        bytes[i] = starts[i] * extent;
    }
    switch (kind) {
    case 0: MPI_Type_contiguous(count, inner, &type); break;
    case 1: MPI_Type_vector(count, length, stride, inner, &type); break;
    case 2: MPI_Type_create_hvector_c(count, length, stride * extent, inner, &type); break;
    case 3: MPI_Type_indexed(count, lengths, starts, inner, &type); break;
    case 4: MPI_Type_create_hindexed(count, lengths, bytes, inner, &type); break;
    case 5: MPI_Type_create_indexed_block(count, length, starts, inner, &type); break;
    case 6: MPI_Type_create_hindexed_block(count, length, bytes, inner, &type); break;
    case 7: MPI_Type_create_resized(inner, lower - 8 * (count % 2), extent + 8 * length, &type); break;
    case 8: MPI_Type_dup(inner, &type); break;
    default:
        /* An array's bounds start at 0, so those of its elements must too. */
        if (lower != 0) return inner;
        type = random_array(inner, kind == 9);
    }
    release(inner);
    return type;
}

/* Appends the tree of constructors, as the library decodes it. */
static void decode(MPI_Datatype type) {
    MPI_Count n[4], counts[32];
    MPI_Aint addresses[32];
    MPI_Datatype inner[MOST];
    int integers[32], combiner, length;
    MPI_Type_get_envelope_c(type, &n[0], &n[1], &n[2], &n[3], &combiner);
    if (combiner == MPI_COMBINER_NAMED) {
        MPI_Type_get_name(type, strchr(recipe, 0), &length);
        return;
    }
    MPI_Type_get_contents_c(type, n[0], n[1], n[2], n[3], integers, addresses, counts, inner);
    sprintf(strchr(recipe, 0), " %d(", combiner);
    for (int i = 0; i < n[0]; i++) sprintf(strchr(recipe, 0), "%d ", integers[i]);
    for (int i = 0; i < n[1]; i++) sprintf(strchr(recipe, 0), "a%ld ", (long)addresses[i]);
    for (int i = 0; i < n[2]; i++) sprintf(strchr(recipe, 0), "c%ld ", (long)counts[i]);
    for (int i = 0; i < n[3]; i++) decode(inner[i]), release(inner[i]);
    strcat(recipe, ")");
}

static void report(const char *what, long value) {
    if (rank == 0) printf("  %s %ld\n", what, value);
}

static void describe(MPI_Datatype type) {
    MPI_Count values[5];
    const char *names[] = {"size", "lower bound", "extent", "true lower bound", "true extent"};
    recipe[0] = 0;
    decode(type);
    if (rank == 0) printf("type %s\n", recipe);
    MPI_Type_size_c(type, &values[0]);
    MPI_Type_get_extent_c(type, &values[1], &values[2]);
    MPI_Type_get_true_extent_c(type, &values[3], &values[4]);
    for (int i = 0; i < 5; i++) report(names[i], values[i]);
}

static void pack(MPI_Datatype type, int count) {
    int position = 0, read = 0;
    MPI_Aint external = 0;
    scribble(local, 1);
    MPI_Pack(local + MIDDLE, count, type, packed, ARENA, &position, MPI_COMM_WORLD);
    report("packed", digest(packed, position));
    scribble(local, 2);
    MPI_Unpack(packed, position, &read, local + MIDDLE, count, type, MPI_COMM_WORLD);
    report("unpacked", digest(local, ARENA));
    /* MPICH 5.0 crashes on a mixture. */
    if (element == MPI_DATATYPE_NULL) return;
    MPI_Pack_external("external32", local + MIDDLE, count, type, packed, ARENA, &external);
    report("external32", digest(packed, external));
}

/* Each rank works on the other's window. The origin is the same type, or its elements packed. */
static void transfer(MPI_Datatype type, int count, MPI_Win win) {
    int bytes, each = 1, elements, origin_count = count, peer = 1 - rank;
    MPI_Datatype origin = type;
    MPI_Status status;
    if (element != MPI_DATATYPE_NULL && below(2)) {
        MPI_Type_size(type, &bytes);
        MPI_Type_size(origin = element, &each);
        origin_count = count * bytes / each;
    }
    scribble(local, 3), scribble(exposed, 4), scribble(fetched, 5);
    MPI_Win_fence(0, win);
    MPI_Get(fetched + MIDDLE, origin_count, origin, peer, MIDDLE, count, type, win);
    MPI_Win_fence(0, win);
    MPI_Put(local + MIDDLE, origin_count, origin, peer, MIDDLE, count, type, win);
    MPI_Win_fence(0, win);
    report("got", digest(fetched, ARENA));
    report("put", digest(exposed, ARENA));
    if (element != MPI_DATATYPE_NULL) {
        MPI_Win_fence(0, win);
        MPI_Get_accumulate(local + MIDDLE, origin_count, origin, fetched + MIDDLE, count, type, peer, MIDDLE, count, type,
                           MPI_SUM, win);
        MPI_Win_fence(0, win);
        report("fetched", digest(fetched, ARENA));
        report("accumulated", digest(exposed, ARENA));
    }
    MPI_Sendrecv(local + MIDDLE, origin_count, origin, peer, 0, fetched + MIDDLE, count + 1, type, peer, 0,
                 MPI_COMM_WORLD, &status);
    /* MPICH 5.0 may crash when it counts the elements of a mixture. */
    (element == MPI_DATATYPE_NULL ? MPI_Get_count : MPI_Get_elements)(&status, type, &elements);
    report("received", digest(fetched, ARENA));
    report("elements", elements);
}

int main(int argc, char **argv) {
    const MPI_Datatype elements[] = {MPI_DATATYPE_NULL, MPI_INT, MPI_DOUBLE, MPI_UINT16_T};
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    MPI_Aint lower, extent;
    MPI_Win win;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Get_library_version(version, &length);
    if (rank == 0) printf("%.*s\n", (int)strcspn(version, " "), version);
    MPI_Win_allocate(ARENA, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &exposed, &win);
    state = atoi(argv[1]);
    for (int left = atoi(argv[2]); left > 0;) {
        element = elements[below(4)];
        MPI_Datatype type = random_type(DEPTH);
        int count = 1 + below(3);
        MPI_Type_get_extent(type, &lower, &extent);
        if (labs(lower) + extent * (count + 1) < MIDDLE) {
            MPI_Type_commit(&type);
            describe(type);
            pack(type, count);
            transfer(type, count, win);
            left--;
        }
        release(type);
    }
    MPI_Win_free(&win);
    MPI_Finalize();
}

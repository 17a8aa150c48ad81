/* Writes and reads a file through random views, in random forms of access, and prints what the file
 * holds and what was read. Two libraries with the standard ABI must print the same.
 *
 *   mpiexec -n RANKS views FILE SEED VIEWS
 *
 * The ranks' writes never overlap, and no read passes the end of the file, where MPICH's counts are
 * those that were asked for. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ARENA = 1 << 21, MOST_RANKS = 16, MOST_BLOCKS = 60 };
enum { AT, AT_ALL, OWN, OWN_ALL, SHARED, ORDERED, PLACES };
enum { BLOCKING, NONBLOCKING, SPLIT, WAYS };

static int rank, size, is_external, may_lengthen;
static uint64_t state;
static MPI_File file;
static _Alignas(16) unsigned char memory[ARENA];

/* Every rank draws the same numbers. */
static int below(int limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % limit;
}

/* A number of this rank's own. */
static int mine_below(int limit) {
    int mine = 0;
    for (int other = 0; other < size; other++) {
        int number = below(1 << 30);
        if (other == rank) mine = number;
    }
    return mine % limit;
}

/* A hole that a write leaves beyond the old end of the file is undefined. MPICH may fill it with 255,
 * which is otherwise in no file and no buffer here. */
static unsigned digest(unsigned sum, const unsigned char *bytes, size_t length) {
    for (; length--; bytes++) sum = (sum ^ (*bytes == 255 ? 0 : *bytes)) * 16777619u;
    return sum;
}

static void report(const char *what, long long value) {
    long long all[MOST_RANKS];
    MPI_Gather(&value, 1, MPI_LONG_LONG, all, 1, MPI_LONG_LONG, 0, MPI_COMM_WORLD);
    if (rank > 0) return;
    printf(" %s:", what);
    for (int other = 0; other < size; other++) printf(" %lld", all[other]);
    puts("");
}

static void settle(void) {
    MPI_File_sync(file);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_File_sync(file);
}

static void make_file(const char *path, int length) {
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        FILE *plain = fopen(path, "w");
        while (length--) fputc(64 + length % 59, plain);
        fclose(plain);
    }
    MPI_Barrier(MPI_COMM_WORLD);
}

static void report_file(const char *path) {
    unsigned char chunk[1 << 16];
    unsigned sum = 0;
    long long length = 0;
    FILE *plain = fopen(path, "r");
    for (size_t got; rank == 0 && (got = fread(chunk, 1, sizeof chunk, plain)); length += got) sum = digest(sum, chunk, got);
    fclose(plain);
    if (rank == 0) printf(" file: %lld bytes, %u\n", length, sum);
    MPI_Barrier(MPI_COMM_WORLD);
}

/* This rank's part of a pattern of copies of `inner`, which it shares with no other rank. */
static MPI_Datatype random_part(MPI_Datatype inner, const char **name) {
    int axes = 1 + below(3), grid[3] = {0}, sizes[3], lengths[MOST_BLOCKS], starts[MOST_BLOCKS], kinds[3];
    int blocks = 0, end = 0;
    int order = below(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN, longest = 1 << below(axes == 1 ? 12 : 9 / axes + 1);
    MPI_Aint lower, extent;
    MPI_Datatype type, bounded;
    MPI_Dims_create(size, axes, grid);
    for (int turns = below(axes); turns--;) {
        int first = grid[0];
        memmove(grid, grid + 1, (axes - 1) * sizeof *grid);
        grid[axes - 1] = first;
    }
    switch (below(3)) {
    case 0:
        *name = "subarray";
        for (int axis = 0, rest = rank; axis < axes; rest /= grid[axis++]) {
            int length = 1 + below(longest), pitch = length + (below(4) == 0), margin = below(4) == 0;
            lengths[axis] = length;
            starts[axis] = margin + rest % grid[axis] * pitch;
            sizes[axis] = 2 * margin + grid[axis] * pitch;
        }
        MPI_Type_create_subarray(axes, sizes, lengths, starts, order, inner, &type);
        return type;
    case 1:
        *name = "darray";
        for (int axis = 0; axis < axes; axis++) {
            kinds[axis] = below(2) ? MPI_DISTRIBUTE_BLOCK : MPI_DISTRIBUTE_CYCLIC;
            lengths[axis] = kinds[axis] == MPI_DISTRIBUTE_BLOCK ? MPI_DISTRIBUTE_DFLT_DARG : 1 + below(3);
            sizes[axis] = grid[axis] * (3 + below(longest)) + below(2);
        }
        MPI_Type_create_darray(size, rank, axes, sizes, kinds, lengths, grid, order, inner, &type);
        return type;
    default:
        *name = "indexed";
        for (int block = 0, all = size + below(MOST_BLOCKS - size); block < all; block++) {
            int owner = block < size ? block : below(size + 1), length = 1 + below(longest > 64 ? 64 : longest);
            if (owner == rank) starts[blocks] = end, lengths[blocks++] = length;
            end += length;
        }
        MPI_Type_indexed(blocks, lengths, starts, inner, &type);
        MPI_Type_get_extent(inner, &lower, &extent);
        MPI_Type_create_resized(type, 0, end * extent, &bounded);
        MPI_Type_free(&type);
        return bounded;
    }
}

#define FORMS(verb)                                                                                              \
    static void verb##_by(int place, int way, MPI_Offset at, int count, MPI_Datatype type, MPI_Status *status) { \
        MPI_Request request = MPI_REQUEST_NULL;                                                                  \
        if (way == SPLIT && place % 2 == 0) way = BLOCKING;                                                      \
        switch (place * WAYS + way) {                                                                            \
        case AT * WAYS: MPI_File_##verb##_at(file, at, memory, count, type, status); break;                      \
        case AT * WAYS + NONBLOCKING: MPI_File_i##verb##_at(file, at, memory, count, type, &request); break;     \
        case AT_ALL * WAYS: MPI_File_##verb##_at_all(file, at, memory, count, type, status); break;              \
        case AT_ALL * WAYS + NONBLOCKING: MPI_File_i##verb##_at_all(file, at, memory, count, type, &request); break; \
        case AT_ALL * WAYS + SPLIT:                                                                              \
            MPI_File_##verb##_at_all_begin(file, at, memory, count, type);                                       \
            MPI_File_##verb##_at_all_end(file, memory, status);                                                  \
            break;                                                                                               \
        case OWN * WAYS: MPI_File_##verb(file, memory, count, type, status); break;                              \
        case OWN * WAYS + NONBLOCKING: MPI_File_i##verb(file, memory, count, type, &request); break;             \
        case OWN_ALL * WAYS: MPI_File_##verb##_all(file, memory, count, type, status); break;                    \
        case OWN_ALL * WAYS + NONBLOCKING: MPI_File_i##verb##_all(file, memory, count, type, &request); break;   \
        case OWN_ALL * WAYS + SPLIT:                                                                             \
            MPI_File_##verb##_all_begin(file, memory, count, type);                                              \
            MPI_File_##verb##_all_end(file, memory, status);                                                     \
            break;                                                                                               \
        case SHARED * WAYS: MPI_File_##verb##_shared(file, memory, count, type, status); break;                  \
        case SHARED * WAYS + NONBLOCKING: MPI_File_i##verb##_shared(file, memory, count, type, &request); break; \
        case ORDERED * WAYS: MPI_File_##verb##_ordered(file, memory, count, type, status); break;                \
        default:                                                                                                 \
            MPI_File_##verb##_ordered_begin(file, memory, count, type);                                          \
            MPI_File_##verb##_ordered_end(file, memory, status);                                                 \
        }                                                                                                        \
        if (request != MPI_REQUEST_NULL) MPI_Wait(&request, status);                                             \
    }
FORMS(read)
FORMS(write)

/* Moves up to `most` etypes from `at` on, in a random form and from a random buffer. */
static void transfer(int writes, int is_shared, MPI_Offset at, int most, MPI_Datatype etype) {
    int place = is_shared ? SHARED + below(2) : below(SHARED), way = below(WAYS), moved;
    int length = 1 + below(5), gap = below(2) * below(3), count = mine_below(most / length + 1);
    if (mine_below(8) == 0) count = 0;
    /* In external32, MPICH 5.0 gets nonblocking calls and ordered reads wrong, and may crash on a buffer with gaps. */
    if (is_external) way = BLOCKING, gap = 0, place -= place == ORDERED && !writes;
    /* Its collective writes may put stale data in holes beyond the end of the file. */
    if (writes && may_lengthen && !is_shared) place -= place % 2;
    MPI_Datatype block, type;
    MPI_Aint lower, extent;
    MPI_Offset position;
    MPI_Status status;
    MPI_Type_get_extent(etype, &lower, &extent);
    MPI_Type_contiguous(length, etype, &block);
    MPI_Type_create_resized(block, 0, (length + gap) * extent, &type);
    MPI_Type_commit(&type);
    size_t used = (size_t)count * (length + gap) * extent;
    for (size_t i = 0; i < used + 64; i++) memory[i] = writes ? 1 + (i * 7 + i / 251 + rank * 13 + state % 97) % 61 : 200;
    if (rank == 0) printf(" %s in place %d, way %d\n", writes ? "write" : "read", place, way);

    (is_shared ? MPI_File_seek_shared : MPI_File_seek)(file, at, MPI_SEEK_SET);
    for (int turn = 0; turn < size; turn++) {
        if (turn == (place == SHARED ? rank : 0)) (writes ? write_by : read_by)(place, way, at, count, type, &status);
        if (is_shared) MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_Get_count(&status, type, &moved);
    (is_shared ? MPI_File_get_position_shared : MPI_File_get_position)(file, &position);
    report("count", count ? moved : 0);
    report("position", position);
    report("memory", digest(0, memory, used + 64));
    MPI_Type_free(&type);
    MPI_Type_free(&block);
}

static void try_view(const char *path, int number) {
    MPI_Datatype etype = ((MPI_Datatype[]){MPI_BYTE, MPI_SHORT, MPI_INT, MPI_DOUBLE})[below(4)], inner, filetype;
    int is_shared = below(4) == 0, bytes, unit, displacement = below(2) * below(5000), own = rank;
    is_external = below(6) == 0;
    const char *name, *representation = is_external ? "external32" : "native";
    char text[16];
    MPI_Aint lower, extent;
    MPI_Offset offset;
    MPI_Info info;
    make_file(path, below(2) * below(100000));
    MPI_Info_create(&info);
    sprintf(text, "%d", 4096 << below(10));
    MPI_Info_set(info, "cb_buffer_size", text);
    MPI_File_open(MPI_COMM_WORLD, path, MPI_MODE_RDWR, info, &file);
    MPI_Info_free(&info);
    MPI_File_set_atomicity(file, below(8) == 0);

    MPI_Type_vector(1 + below(2), 1 + below(2), 2 + below(2), etype, &inner);
    /* The shared pointer needs one view on all ranks. */
    if (is_shared) rank = below(size);
    filetype = random_part(below(3) ? etype : inner, &name);
    rank = own;
    MPI_Type_commit(&filetype);
    MPI_File_set_view(file, displacement, etype, filetype, representation, MPI_INFO_NULL);
    if (rank == 0) printf("view %d: %s, %s\n", number, name, representation);

    MPI_Type_size(filetype, &bytes);
    MPI_Type_size(etype, &unit);
    MPI_Type_get_extent(filetype, &lower, &extent);
    int tiles = 1 + below(3), most = tiles * bytes / unit, room = ARENA / 4 / unit;
    MPI_Offset at = is_shared ? below(most + 1) : mine_below(most + 1);
    if (below(2)) at = 0;
    most = (most < room ? most : room) / (is_shared ? size : 1);
    MPI_Offset ample = displacement + (2 * tiles + 1) * extent;
    may_lengthen = below(4) == 0;
    if (!may_lengthen) MPI_File_set_size(file, ample);
    settle();
    transfer(1, is_shared, at, most, etype);
    settle();
    report_file(path);
    MPI_File_get_byte_offset(file, at, &offset);
    report("byte offset", offset);

    MPI_File_set_size(file, ample);
    settle();
    transfer(0, is_shared, at / 2, most, etype);
    MPI_File_close(&file);
    MPI_Type_free(&filetype);
    MPI_Type_free(&inner);
}

int main(int argc, char **argv) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 4 || size > MOST_RANKS) MPI_Abort(MPI_COMM_WORLD, 2);
    MPI_Get_library_version(version, &length);
    if (rank == 0) printf("%.*s\n", (int)strcspn(version, " "), version);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    state = atoi(argv[2]);
    for (int number = 0; number < atoi(argv[3]); number++) try_view(argv[1], number);
    MPI_Finalize();
}

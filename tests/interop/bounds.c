/* Builds random structs of plain, resized and marked fields, and prints their bounds. MPICH's differ from the standard's,
 * and a program with MPICH's ABI must get MPICH's.
 *
 *   bounds SEED TYPES */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST = 3, DEPTH = 3 };

static uint64_t state;
static MPI_Datatype nothing;

static int below(int limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % limit;
}

/* Prints its recipe. */
static MPI_Datatype random_type(int depth) {
    static const MPI_Datatype named[] = {MPI_CHAR, MPI_SHORT, MPI_INT, MPI_DOUBLE, MPI_LONG_DOUBLE, MPI_C_FLOAT_COMPLEX, MPI_DOUBLE_INT};
    static const char *names[] = {"char", "short", "int", "double", "long double", "complex", "double_int"};
    int kind = depth == 0 ? 0 : below(8), count = 1 + below(MOST), lengths[MOST];
    MPI_Aint starts[MOST], lower, extent;
    MPI_Datatype fields[MOST], type;
    switch (kind) {
    case 0:
    case 1: kind = below(sizeof named / sizeof *named); return printf("%s", names[kind]), named[kind];
    case 2:
        lower = below(20) - 10, extent = 1 + below(40);
        printf("resized(%ld, %ld, ", lower, extent);
        MPI_Type_create_resized(random_type(depth - 1), lower, extent, &type);
        break;
    case 3:
        /* MPICH takes a vector of one element for that element, which shows only if the fields are misaligned. */
        extent = below(60) - 20, count++;
        printf("hvector(%d, %ld, ", count, extent);
        MPI_Type_create_hvector(count, 1, extent, random_type(depth - 1), &type);
        break;
    default:
        printf("struct(");
        for (int i = 0; i < count; i++) {
            /* The first field has data, since a type with none has bounds that depend on its constructor. */
            static const char *words[] = {"lb", "ub", "the first", "nothing"};
            int choice = i == 0 ? 4 : below(9);
            lengths[i] = i == 0 ? 1 + below(2) : below(3), starts[i] = below(100) - 30;
            printf("%s%d at %ld of %s", i ? ", " : "", lengths[i], starts[i], choice < 4 ? words[choice] : "");
            fields[i] = choice == 0 ? MPI_LB : choice == 1 ? MPI_UB : choice == 2 ? fields[0] : choice == 3 ? nothing : random_type(depth - 1);
        }
        MPI_Type_create_struct(count, lengths, starts, fields, &type);
    }
    MPI_Type_get_extent(type, &lower, &extent);
    printf(")[%ld, %ld]", lower, extent);
    return type;
}

int main(int argc, char **argv) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING], library[16];
    int length;
    MPI_Init(&argc, &argv);
    MPI_Get_library_version(version, &length);
    sscanf(version, "%15s", library);
    puts(library);
    MPI_Type_contiguous(0, MPI_INT, &nothing);
    state = atoi(argv[1]);
    for (int turn = 0; turn < atoi(argv[2]); turn++) {
        int sizes[3], combiner, bytes;
        MPI_Datatype type = random_type(1 + turn % DEPTH);
        MPI_Type_get_envelope(type, &sizes[0], &sizes[1], &sizes[2], &combiner);
        MPI_Type_size(type, &bytes);
        printf(": %d bytes, combiner %d of %d\n", bytes, combiner, sizes[2]);
    }
    return MPI_Finalize();
}

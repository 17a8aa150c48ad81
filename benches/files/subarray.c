/* Times a collective write and read of a 3-D array of doubles, 256 MiB, on 4 ranks.
 *
 *   mpiexec -n 4 subarray FILE REPEATS
 *
 * It prints a line "DECOMPOSITION/CALL MILLISECONDS" for each repeat. The time is the slowest rank's,
 * from opening the file to closing it, with no MPI_File_sync: the data ends in the page cache. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { RANKS = 4, X = 256, Y = 256, Z = 512, OWN = X * Y * Z / RANKS };

/* The last dimension is the fastest. `ghosts` surround the block in memory. */
static const struct Cut {
    const char *name;
    int grid[3], ghosts, cycle;
} CUTS[] = {
    {"4x1x1", {4, 1, 1}, 0, 0}, {"2x2x1", {2, 2, 1}, 0, 0},        {"1x2x2", {1, 2, 2}, 0, 0},
    {"1x1x4", {1, 1, 4}, 0, 0}, {"1x2x2-ghosts", {1, 2, 2}, 1, 0}, {"1x1x4-cyclic-4", {1, 1, 4}, 0, 4},
};

static int rank, is_warm;
static const char *path;

static void time_call(const struct Cut *cut, const char *call, MPI_Datatype in_file, double *block, MPI_Datatype in_memory) {
    MPI_File file;
    int reads = !strcmp(call, "read");
    MPI_Barrier(MPI_COMM_WORLD);
    double time = MPI_Wtime();
    MPI_File_open(MPI_COMM_WORLD, path, reads ? MPI_MODE_RDONLY : MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    MPI_File_set_view(file, 0, MPI_DOUBLE, in_file, "native", MPI_INFO_NULL);
    if (reads) MPI_File_read_all(file, block, 1, in_memory, MPI_STATUS_IGNORE);
    else MPI_File_write_all(file, block, 1, in_memory, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
    time = MPI_Wtime() - time;
    MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0 && is_warm) printf("%s/%s %.1f\n", cut->name, call, 1e3 * time);
}

static void require(int holds, const struct Cut *cut) {
    if (holds) return;
    fprintf(stderr, "%s: wrong data on rank %d\n", cut->name, rank);
    MPI_Abort(MPI_COMM_WORLD, 3);
}

/* Each element is its own index in the file. This rank looks at a quarter of them, without MPI. */
static void check_file(const struct Cut *cut) {
    double row[Z];
    FILE *plain = fopen(path, "r");
    fseek(plain, sizeof(double) * OWN * rank, SEEK_SET);
    for (int first = OWN * rank; first < OWN * (rank + 1); first += Z) {
        require(fread(row, sizeof row, 1, plain) == 1, cut);
        for (int z = 0; z < Z; z++) require(row[z] == first + z, cut);
    }
    fclose(plain);
}

static void measure(const struct Cut *cut, int repeats) {
    int whole[] = {X, Y, Z}, own[3], start[3], padded[3], g = cut->ghosts, margin[] = {g, g, g};
    int kinds[] = {MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC};
    int cycles[] = {MPI_DISTRIBUTE_DFLT_DARG, MPI_DISTRIBUTE_DFLT_DARG, cut->cycle};
    MPI_Datatype in_file, in_memory;
    for (int axis = 2, rest = rank; axis >= 0; rest /= cut->grid[axis--]) {
        own[axis] = whole[axis] / cut->grid[axis];
        start[axis] = rest % cut->grid[axis] * own[axis];
        padded[axis] = own[axis] + 2 * g;
    }
    if (cut->cycle)
        MPI_Type_create_darray(RANKS, rank, 3, whole, kinds, cycles, cut->grid, MPI_ORDER_C, MPI_DOUBLE, &in_file);
    else
        MPI_Type_create_subarray(3, whole, own, start, MPI_ORDER_C, MPI_DOUBLE, &in_file);
    MPI_Type_create_subarray(3, padded, own, margin, MPI_ORDER_C, MPI_DOUBLE, &in_memory);
    MPI_Type_commit(&in_file);
    MPI_Type_commit(&in_memory);

    size_t bytes = sizeof(double) * padded[0] * padded[1] * padded[2];
    double *block = calloc(bytes, 1), *found = malloc(bytes);
    for (int x = 0; x < own[0]; x++)
        for (int y = 0; y < own[1]; y++)
            for (int z = 0, c = cut->cycle; z < own[2]; z++) {
                int column = c ? (z / c * RANKS + rank) * c + z % c : start[2] + z;
                block[((x + g) * padded[1] + y + g) * padded[2] + z + g] = ((start[0] + x) * Y + start[1] + y) * Z + column;
            }
    /* The first pass is not reported: a virtual machine may have to find the memory for its page cache. */
    for (int pass = 0; pass <= repeats; pass++) {
        is_warm = pass > 0;
        memset(found, 0, bytes);
        time_call(cut, "write", in_file, block, in_memory);
        check_file(cut);
        time_call(cut, "rewrite", in_file, block, in_memory);
        time_call(cut, "read", in_file, found, in_memory);
        require(!memcmp(found, block, bytes), cut);
        if (rank == 0) MPI_File_delete(path, MPI_INFO_NULL);
    }
    free(block);
    free(found);
    MPI_Type_free(&in_file);
    MPI_Type_free(&in_memory);
}

int main(int argc, char **argv) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int ranks, length;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc != 3 || ranks != RANKS) MPI_Abort(MPI_COMM_WORLD, 2);
    MPI_Get_library_version(version, &length);
    if (rank == 0) printf("%.*s\n", (int)strcspn(version, " "), version);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    path = argv[1];
    for (size_t cut = 0; cut < sizeof CUTS / sizeof *CUTS; cut++) measure(&CUTS[cut], atoi(argv[2]));
    MPI_Finalize();
}

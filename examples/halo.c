/* A 3-D stencil whose ranks put their faces straight into their neighbours' ghost layers.
 *
 *   mpicc -O2 halo.c -o halo && mpiexec -n 4 ./halo [CELLS_PER_SIDE [STEPS]]
 *
 * The grid is periodic and starts as one wave, which a step only scales. So every cell has a known
 * final value, and the program checks them all. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { AXES = 3, LOW = 0, HIGH = 1 };

/* One period of a wave, in which a cell's two neighbours add up to the cell itself. */
static const double WAVE[] = {2, 1, -1, -2, -1, 1};
enum { PERIOD = sizeof WAVE / sizeof *WAVE };
/* A step adds to a cell this much of each of its six neighbours, and keeps KEPT of its own value. */
static const double SPREAD = 0.001, KEPT = 0.994;

static int side, padded, corner[AXES];

static size_t cell(int z, int y, int x) { return ((size_t)z * padded + y) * padded + x; }

static double initial(int z, int y, int x) {
    return WAVE[(corner[0] + z) % PERIOD] * WAVE[(corner[1] + y) % PERIOD] * WAVE[(corner[2] + x) % PERIOD];
}

/* The cells of one plane across `axis`, without their edges. */
static MPI_Datatype face(int axis, int plane) {
    int sizes[AXES] = {padded, padded, padded}, part[AXES] = {side, side, side}, start[AXES] = {1, 1, 1};
    MPI_Datatype type;
    part[axis] = 1;
    start[axis] = plane;
    MPI_Type_create_subarray(AXES, sizes, part, start, MPI_ORDER_C, MPI_DOUBLE, &type);
    MPI_Type_commit(&type);
    return type;
}

#define EACH_CELL(z, y, x)              \
    for (int z = 1; z <= side; z++)     \
        for (int y = 1; y <= side; y++) \
            for (int x = 1; x <= side; x++)

static void relax(const double *restrict old, double *restrict new) {
    size_t row = cell(0, 1, 0), plane = cell(1, 0, 0);
    EACH_CELL(z, y, x) {
        const double *at = old + cell(z, y, x);
        new[cell(z, y, x)] = KEPT * *at + SPREAD * (at[-1] + at[1] + *(at - row) + at[row] + *(at - plane) + at[plane]);
    }
}

int main(int argc, char **argv) {
    int rank, size, dims[AXES] = {0}, periodic[AXES] = {1, 1, 1}, neighbour[AXES][2];
    MPI_Datatype inner[AXES][2], ghost[AXES][2];
    MPI_Comm grid;
    MPI_Win win;
    double *fields;

    MPI_Init(&argc, &argv);
    side = argc > 1 ? atoi(argv[1]) : 24;
    padded = side + 2;
    int steps = argc > 2 ? atoi(argv[2]) : 500;
    if (side <= 0 || side % PERIOD) {
        fprintf(stderr, "the cells per side must be a positive multiple of %d\n", PERIOD);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Dims_create(size, AXES, dims);
    MPI_Cart_create(MPI_COMM_WORLD, AXES, dims, periodic, 0, &grid);
    MPI_Comm_rank(grid, &rank);
    MPI_Cart_coords(grid, rank, AXES, corner);
    for (int axis = 0; axis < AXES; axis++) {
        corner[axis] *= side;
        MPI_Cart_shift(grid, axis, 1, &neighbour[axis][LOW], &neighbour[axis][HIGH]);
        inner[axis][LOW] = face(axis, 1);
        inner[axis][HIGH] = face(axis, side);
        ghost[axis][LOW] = face(axis, 0);
        ghost[axis][HIGH] = face(axis, side + 1);
    }

    /* Steps alternate between two fields, so one fence a step keeps puts and reads apart. */
    MPI_Aint cells = cell(padded, 0, 0);
    MPI_Win_allocate(2 * cells * sizeof(double), sizeof(double), MPI_INFO_NULL, grid, &fields, &win);
    EACH_CELL(z, y, x) fields[cell(z, y, x)] = initial(z, y, x);

    MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
    double started = MPI_Wtime(), scale = 1;
    for (int step = 0; step < steps; step++) {
        MPI_Aint current = step % 2 * cells;
        for (int axis = 0; axis < AXES; axis++)
            for (int end = LOW; end <= HIGH; end++)
                MPI_Put(fields + current, 1, inner[axis][end], neighbour[axis][end], current, 1, ghost[axis][!end], win);
        MPI_Win_fence(0, win);
        relax(fields + current, fields + (cells - current));
        scale *= KEPT + AXES * SPREAD;
    }
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    double seconds = MPI_Wtime() - started;

    long wrong = 0;
    EACH_CELL(z, y, x) {
        double error = fields[steps % 2 * cells + cell(z, y, x)] - scale * initial(z, y, x);
        wrong += !(-1e-11 < error && error < 1e-11);
    }
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, grid);
    if (rank == 0)
        printf("halo: %d x %d x %d ranks of %d^3 cells, %d steps in %.4f s, %ld cells wrong\n", dims[0], dims[1], dims[2],
               side, steps, seconds, wrong);

    for (int axis = 0; axis < AXES; axis++)
        for (int end = LOW; end <= HIGH; end++) {
            MPI_Type_free(&inner[axis][end]);
            MPI_Type_free(&ghost[axis][end]);
        }
    MPI_Win_free(&win);
    MPI_Comm_free(&grid);
    MPI_Finalize();
    return wrong != 0;
}

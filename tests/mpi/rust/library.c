/* A library that knows nothing of Rust. */
#include <mpi.h>

/* Adds up the ranks of `comm` in a window on the last one, and tells all of them. */
int sum_of_ranks(MPI_Comm comm) {
    int rank, size, *sum;
    MPI_Win win;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    MPI_Win_allocate(sizeof *sum, sizeof *sum, MPI_INFO_NULL, comm, &sum, &win);
    *sum = 0;
    MPI_Win_fence(0, win);
    MPI_Accumulate(&rank, 1, MPI_INT, size - 1, 0, 1, MPI_INT, MPI_SUM, win);
    MPI_Win_fence(0, win);
    int result = *sum;
    MPI_Win_free(&win);
    MPI_Bcast(&result, 1, MPI_INT, size - 1, comm);
    return result;
}

MPI_Comm reversed_world(void) {
    MPI_Comm reversed;
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    return reversed;
}

void send_rank(MPI_Comm comm, int to) {
    int rank;
    MPI_Comm_rank(comm, &rank);
    MPI_Send(&rank, 1, MPI_INT, to, 9, comm);
}

long long counter(const char *name) {
    MPI_Count value;
    MPIX_Get_counter(name, &value);
    return value;
}

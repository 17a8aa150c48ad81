/* A long message is sent when its receiver is already in MPI_Finalize. Neither rank has kept its request. */
#include "check.h"
#include <unistd.h>

int main(void) {
    static int words[8 << 20];
    MPI_Request request;
    begin();
    if (rank == 0) {
        MPI_Irecv(words, LENGTH(words), MPI_INT, previous, 0, MPI_COMM_WORLD, &request);
        MPI_Request_free(&request);
    } else if (next == 0) {
        for (int i = 0; i < LENGTH(words); i++) words[i] = i;
        usleep(100000);
        MPI_Isend(words, LENGTH(words), MPI_INT, next, 0, MPI_COMM_WORLD, &request);
        MPI_Request_free(&request);
    }
    CHECK(MPI_Finalize() == MPI_SUCCESS);
    if (rank != 0) return 0;
    int wrong = 0;
    for (int i = 0; i < LENGTH(words); i++) wrong += words[i] != i;
    wrong ? printf("%d words are wrong\n", wrong) : puts("ok");
}

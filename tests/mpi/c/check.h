/* What the C tests share. A failed check ends the job; a program that gets to its end prints "ok". */
#include <mpi.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
/* The call fails with this class, and the string of its code has these words. */
#define REFUSED(expected, words, call) refused(__FILE__, __LINE__, expected, words, call)

static int rank, size, next, previous;
/* What a test that loops is working on. */
static const char *variant = "";

static inline void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: rank %d of %d %s: %s\n", file, line, rank, size, variant, what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static inline void refused(const char *file, int line, int expected, const char *words, int code) {
    char text[MPI_MAX_ERROR_STRING];
    int found, length;
    MPI_Error_class(code, &found);
    MPI_Error_string(code, text, &length);
    if (found != expected || !strstr(text, words)) fail(file, line, text);
}

static inline void begin(void) {
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    CHECK(provided == MPI_THREAD_MULTIPLE);
    next = (rank + 1) % size;
    previous = (rank + size - 1) % size;
}

static inline int end(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(MPI_Finalize() == MPI_SUCCESS);
    if (rank == 0) puts("ok");
    return 0;
}

static inline MPI_Datatype committed(MPI_Datatype type) {
    MPI_Type_commit(&type);
    return type;
}

static inline MPI_Datatype vector_of(MPI_Datatype inner, int count, int stride) {
    MPI_Datatype type;
    MPI_Type_vector(count, 1, stride, inner, &type);
    return committed(type);
}

static inline MPI_Group group_of(int member) {
    MPI_Group world, one;
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, 1, &member, &one);
    MPI_Group_free(&world);
    return one;
}

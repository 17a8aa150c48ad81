/* The part of each Fortran library that is not generated: the slow cases of arguments.h, and what only Fortran has. */
#include <stdio.h>
#include <string.h>

#include "arguments.h"

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) {
        fprintf(stderr, "farside: no memory to pass %zu values of %zu bytes from Fortran to C\n", count, size);
        PMPI_Abort(MPI_COMM_WORLD, MPI_ERR_NO_MEM);
    }
    return memory;
}

char *to_text(const char *text, size_t length, bool trims_start) {
    while (length && text[length - 1] == ' ') length--;
    while (length && trims_start && *text == ' ') text++, length--;
    return memcpy(allocate(length + 1, 1), text, length);
}

void from_answer(const Answer answer, char *text, size_t length) {
    if (answer[0] == UNANSWERED) return;
    size_t used = strnlen(answer, length);
    memset((char *)memcpy(text, answer, used) + used, ' ', length - used);
}

/* Procedures without a C function. */

void mpi_f_sync_reg_(void *buffer) { (void)buffer; }

/* The predefined callbacks, which a program may also call. */

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define COPY(name, Value, keeps)                                                                                \
    void name(MPI_Fint *old, MPI_Fint *key, Value *state, Value *in, Value *out, MPI_Fint *flag, MPI_Fint *ierror) { \
        if ((*flag = keeps)) *out = *in;                                                                        \
        succeed(ierror);                                                                                        \
    }

COPY(mpi_dup_fn_, MPI_Fint, true)
COPY(mpi_comm_dup_fn_, MPI_Aint, true)
ALIAS(mpi_type_dup_fn_, mpi_comm_dup_fn_);
ALIAS(mpi_win_dup_fn_, mpi_comm_dup_fn_);

COPY(mpi_null_copy_fn_, MPI_Fint, false)
ALIAS(mpi_comm_null_copy_fn_, mpi_null_copy_fn_);
ALIAS(mpi_type_null_copy_fn_, mpi_null_copy_fn_);
ALIAS(mpi_win_null_copy_fn_, mpi_null_copy_fn_);

void mpi_null_delete_fn_(MPI_Fint *object, MPI_Fint *key, void *value, void *state, MPI_Fint *ierror) { succeed(ierror); }
ALIAS(mpi_comm_null_delete_fn_, mpi_null_delete_fn_);
ALIAS(mpi_type_null_delete_fn_, mpi_null_delete_fn_);
ALIAS(mpi_win_null_delete_fn_, mpi_null_delete_fn_);

/* It stands for no function, and is never called. */
void mpi_conversion_fn_null_(void) {}
ALIAS(mpi_conversion_fn_null_c_, mpi_conversion_fn_null_);

#include "aliases.h"

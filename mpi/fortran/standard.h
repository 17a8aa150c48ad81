/* What the entry points need for the standard ABI: Farside's sentinels, handles as integers, and array sections. */
#include <ISO_Fortran_binding.h>

#include "arguments.h"

/* Sentinels: the common blocks of sentinels.inc, and that of the two statuses, which C can name too. */

extern struct Sentinels {
    int bottom, in_place, automatic, unweighted, weights_empty, errcodes_ignore;
} farside_sentinels_;
extern MPI_Status farside_ignore_[2];

INLINE void *to_address(void *buffer) {
    if (__builtin_expect((uintptr_t)buffer - (uintptr_t)&farside_sentinels_ >= sizeof farside_sentinels_, true))
        return buffer;
    return buffer == &farside_sentinels_.in_place    ? MPI_IN_PLACE
           : buffer == &farside_sentinels_.automatic ? MPI_BUFFER_AUTOMATIC
                                                     : MPI_BOTTOM;
}

INLINE void *from_address(void *buffer) { return buffer == MPI_BUFFER_AUTOMATIC ? &farside_sentinels_.automatic : buffer; }

INLINE int *to_weights(int *weights) {
    return weights == &farside_sentinels_.unweighted      ? MPI_UNWEIGHTED
           : weights == &farside_sentinels_.weights_empty ? MPI_WEIGHTS_EMPTY
                                                          : weights;
}

INLINE MPI_Status *to_status(MPI_Status *status) {
    return (uintptr_t)status - (uintptr_t)farside_ignore_ < sizeof farside_ignore_ ? MPI_STATUS_IGNORE : status;
}

/* Handles. A predefined one is a small number, the same in both languages. A bad one becomes 0. */

enum { PREDEFINED = 4096 };

/* C's copy of an array of handles, for the length of a call. */
typedef struct {
    void *first;
    MPI_Count length;
    void *room[64];
} Array;

#define HANDLE(Type, Prefix)                                                                                     \
    INLINE MPI_##Type to_##Type(MPI_Fint handle) {                                                               \
        return (unsigned)handle < PREDEFINED ? (MPI_##Type)(intptr_t)handle : PMPI_##Prefix##_fromint(handle);   \
    }                                                                                                            \
    INLINE MPI_Fint from_##Type(MPI_##Type handle) {                                                             \
        return (uintptr_t)handle < PREDEFINED ? (MPI_Fint)(intptr_t)handle : PMPI_##Prefix##_toint(handle);      \
    }                                                                                                            \
    static inline MPI_##Type *lend_##Type(Array *array, const MPI_Fint *handles, MPI_Count length) {             \
        bool fits = length <= (MPI_Count)(sizeof array->room / sizeof *array->room);                             \
        void **first = array->first = fits ? array->room : allocate(length, sizeof *first);              \
        array->length = length;                                                                                  \
        for (MPI_Count at = 0; at < length; at++) first[at] = handles ? to_##Type(handles[at]) : 0;              \
        return array->first;                                                                                     \
    }                                                                                                            \
    static inline void return_##Type(Array *array, MPI_Fint *handles) {                                          \
        void **first = array->first;                                                                             \
        for (MPI_Count at = 0; handles && at < array->length; at++)                                              \
            if (first[at]) handles[at] = from_##Type(first[at]);                                                 \
        if (first != array->room) free(first);                                                                   \
    }
EACH_HANDLE(HANDLE)

/* Makes C's copy of `array`, whose name ends in an underscore, and ends it. Either direction may be NULL. */
#define LEND(Type, array, from, length) \
    Array array##_copy;                 \
    MPI_##Type *array##_ = lend_##Type(&array##_copy, from, length)
#define RETURN(Type, array, to) return_##Type(&array##_copy, to)

/* How many datatypes an alltoallw takes. It is 0 for a communicator that the call will refuse. */
INTERNAL int count_peers(MPI_Comm comm);
INTERNAL int count_neighbours(MPI_Comm comm, bool outgoing);

/* Array sections. mpi/src/fortran/section.rs has these types too, and says what they mean. */

typedef enum { BLOCK, BLOCKS, STAGED } Role;

typedef struct {
    void *address;
    MPI_Count count;
    MPI_Datatype datatype;
    struct Stage *stage;
} Buffer;

typedef struct {
    ptrdiff_t count, stride;
} Dimension;

void farside_fortran_section(Buffer *buffer, Role role, const Dimension *dimensions, size_t rank);
void farside_fortran_unstage(struct Stage *stage, MPI_Request *request);
int farside_fortran_refuse(const char *function, MPI_Comm comm, MPI_Win win);

INTERNAL bool is_empty(const CFI_cdesc_t *array);

/* Where a rank ignores a buffer, programs pass arrays that are not allocated, whose strides may be anything. */
INLINE bool is_contiguous(const CFI_cdesc_t *array) {
    CFI_index_t bytes = array->elem_len;
    for (int axis = 0; axis < array->rank; bytes *= array->dim[axis++].extent)
        if (array->dim[axis].sm != bytes && array->dim[axis].extent > 1) return !array->base_addr;
    return true;
}

INTERNAL bool is_root(int root, MPI_Comm comm);
INTERNAL Buffer to_section(const CFI_cdesc_t *array, MPI_Count count, MPI_Datatype datatype, Role role);

INLINE Buffer to_buffer(const CFI_cdesc_t *array, MPI_Count count, MPI_Datatype datatype, Role role) {
    if (__builtin_expect(!is_contiguous(array), false)) return to_section(array, count, datatype, role);
    return (Buffer){to_address(array->base_addr), count, datatype, NULL};
}

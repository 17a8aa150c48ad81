/* Fortran's arguments as C's, for the generated entry points. The common case of each is inline.
 * What depends on the ABI is in standard.h and mpich.h. */
#include <limits.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdlib.h>

#define INLINE static inline __attribute__((always_inline))
#define INTERNAL __attribute__((visibility("hidden")))
#define ALIAS(name, original) extern __typeof__(original) name __attribute__((alias(#original)))

typedef void (*Procedure)(void);

/* Each type of handle, with the prefix of its functions. */
#define EACH_HANDLE(X)                                                                                         \
    X(Comm, Comm) X(Datatype, Type) X(Errhandler, Errhandler) X(File, File) X(Group, Group) X(Info, Info)      \
    X(Message, Message) X(Op, Op) X(Request, Request) X(Session, Session) X(Win, Win)

INLINE void succeed(MPI_Fint *ierror) {
    if (ierror) *ierror = MPI_SUCCESS;
}

/* Ends the job if there is no memory. */
INTERNAL void *allocate(size_t count, size_t size);

static inline void count_from_one(int *indices, int count) {
    for (int at = 0; at < count; at++) indices[at] += indices[at] != MPI_UNDEFINED;
}

/* Strings. Fortran's have a length, and are padded with blanks. */

/* Room for the longest string that a call returns. */
typedef char Answer[MPI_MAX_LIBRARY_VERSION_STRING];

/* No text begins with this byte, so it shows that a call has left its answer alone. */
#define UNANSWERED '\xff'

INLINE char *unanswered(Answer answer) {
    answer[0] = UNANSWERED;
    return answer;
}

INTERNAL void from_answer(const Answer answer, char *text, size_t length);
/* A copy for the caller to free. */
INTERNAL char *to_text(const char *text, size_t length, bool trims_start);

INLINE int to_room(int room) { return room + (room > 0 && room < INT_MAX); }
INLINE int from_room(int room) { return room - (room > 0 && room < INT_MAX); }

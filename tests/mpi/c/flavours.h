/* Runs a test on a window of longs of each flavour. Displacements count bytes, as on a dynamic window. */
#include "check.h"

enum { WORDS = 64 };

static MPI_Win win;
static int flavour;
static long *mine;
static MPI_Aint next_base;

/* The displacement of a word in the next rank's window. */
static inline MPI_Aint word(long index) { return next_base + index * (MPI_Aint)sizeof(long); }

static inline int on_one_host(void) {
    MPI_Comm host;
    int neighbours;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &neighbours);
    MPI_Comm_free(&host);
    return neighbours == size;
}

static inline void open_window(long *own) {
    MPI_Aint bytes = WORDS * sizeof(long), base = 0;
    mine = own;
    if (flavour == MPI_WIN_FLAVOR_ALLOCATE) {
        variant = "on an allocated window";
        MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &mine, &win);
    } else if (flavour == MPI_WIN_FLAVOR_SHARED) {
        variant = "on a shared window";
        MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &mine, &win);
    } else if (flavour == MPI_WIN_FLAVOR_CREATE) {
        variant = "on a created window";
        MPI_Win_create(mine, bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    } else {
        variant = "on a dynamic window";
        MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &win);
        MPI_Win_attach(win, mine, bytes);
        MPI_Get_address(mine, &base);
    }
    memset(mine, 0, bytes);
    MPI_Sendrecv(&base, 1, MPI_AINT, previous, 0, &next_base, 1, MPI_AINT, next, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
}

/* The window starts as zeros. The words around the program's own memory must stay so. */
static inline void on_each_flavour(void (*test)(void)) {
    int last = on_one_host() ? MPI_WIN_FLAVOR_SHARED : MPI_WIN_FLAVOR_DYNAMIC;
    for (flavour = MPI_WIN_FLAVOR_CREATE; flavour <= last; flavour++) {
        long own[3][WORDS] = {{0}};
        open_window(own[1]);
        test();
        CHECK(MPI_Win_free(&win) == MPI_SUCCESS && win == MPI_WIN_NULL);
        for (int i = 0; i < WORDS; i++) CHECK(own[0][i] == 0 && own[2][i] == 0);
    }
    variant = "";
}

/* Returns when every rank has ended its epochs, and their effects can be read. */
static inline void settle(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, win);
    MPI_Win_unlock(rank, win);
}

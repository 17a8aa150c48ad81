/* A dynamic window over MPI_Alloc_mem memory is mapped in every kind of epoch, and only while it is attached. */
#include "check.h"

enum { WORDS = 64 };

static MPI_Win win;
static long *mine;
static MPI_Aint theirs;
static int is_neighbour;

static MPI_Count counter(const char *name) {
    MPI_Count value;
    CHECK(MPIX_Win_get_counter(win, name, &value) == MPI_SUCCESS);
    return value;
}

static void attach(long words) {
    MPI_Aint address;
    MPI_Alloc_mem(WORDS * sizeof(long), MPI_INFO_NULL, &mine);
    memset(mine, 0, WORDS * sizeof(long));
    CHECK(MPI_Win_attach(win, mine, words * sizeof(long)) == MPI_SUCCESS);
    MPI_Get_address(mine, &address);
    MPI_Sendrecv(&address, 1, MPI_AINT, previous, 0, &theirs, 1, MPI_AINT, next, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void detach(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(MPI_Win_detach(win, mine) == MPI_SUCCESS);
    MPI_Free_mem(mine);
}

static MPI_Aint word(long index) { return theirs + index * (MPI_Aint)sizeof(long); }

/* Adds 3 to the first word, in three calls of which none waits for the one before. */
static void update(long before) {
    static long one = 1, expected, new, old;
    expected = before + 2, new = before + 3;
    CHECK(MPI_Accumulate(&one, 1, MPI_LONG, next, word(0), 1, MPI_LONG, MPI_SUM, win) == MPI_SUCCESS);
    CHECK(MPI_Fetch_and_op(&one, &old, MPI_LONG, next, word(0), MPI_SUM, win) == MPI_SUCCESS);
    CHECK(MPI_Compare_and_swap(&new, &expected, mine + 1, MPI_LONG, next, word(0), win) == MPI_SUCCESS);
}

static void every_kind_of_epoch(void) {
    MPI_Group origin = group_of(previous), target = group_of(next);
    MPI_Count notifications;
    long seven = 7;
    attach(WORDS);
    MPI_Win_fence(0, win);
    update(0);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    CHECK(mine[0] == 3 && mine[1] == 2);

    MPI_Win_post(origin, 0, win);
    MPI_Win_start(target, 0, win);
    update(3);
    REFUSED(MPI_ERR_RMA_SYNC, "", MPI_Win_flush(next, win));
    MPI_Win_complete(win);
    MPI_Win_wait(win);
    CHECK(mine[0] == 6 && mine[1] == 5);
    MPI_Barrier(MPI_COMM_WORLD);

    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, win);
    update(6);
    MPI_Win_flush(next, win);
    MPIX_Put_notify(&seven, 1, MPI_LONG, next, word(2), 1, MPI_LONG, 0, win);
    MPI_Win_unlock(next, win);
    MPIX_Win_notify_wait(win, 0, 1, &notifications);
    CHECK(mine[0] == 9 && mine[1] == 8 && mine[2] == 7);

    REFUSED(MPI_ERR_RMA_SYNC, "", MPI_Put(&seven, 1, MPI_LONG, next, word(0), 1, MPI_LONG, win));
    REFUSED(MPI_ERR_RMA_SYNC, "", MPI_Win_flush(next, win));
    CHECK(counter("paths.mapped.operations") == (is_neighbour ? 10 : 0));
    CHECK(counter("paths.mapped.bytes") == (is_neighbour ? 80 : 0));
    detach();
    MPI_Group_free(&origin);
    MPI_Group_free(&target);
}

static int put(MPI_Aint at) {
    long one = 1;
    int code = MPI_Put(&one, 1, MPI_LONG, next, at, 1, MPI_LONG, win);
    return code == MPI_SUCCESS ? MPI_Win_flush(next, win) : code;
}

/* The allocator hands out the same place again, of which less is attached each time. */
static void memory_that_is_freed_and_reused(void) {
    MPI_Win_lock_all(0, win);
    for (long words = 8; words >= 0; words--) {
        attach(words);
        for (long i = 0; i < words; i++) CHECK(put(word(i)) == MPI_SUCCESS);
        REFUSED(MPI_ERR_RMA_RANGE, "attached", put(word(words)));
        MPI_Barrier(MPI_COMM_WORLD);
        MPI_Win_sync(win);
        for (long i = 0; i < WORDS; i++) CHECK(mine[i] == (i < words));
        detach();

        MPI_Alloc_mem(WORDS * sizeof(long), MPI_INFO_NULL, &mine);
        mine[0] = 0;
        MPI_Barrier(MPI_COMM_WORLD);
        REFUSED(MPI_ERR_RMA_RANGE, "attached", put(word(0)));
        MPI_Barrier(MPI_COMM_WORLD);
        CHECK(mine[0] == 0);
        MPI_Free_mem(mine);
    }
    MPI_Win_unlock_all(win);
}

/* The detach may mean the empty region or the other. The next attach shows that it meant the other. */
static void a_region_that_an_empty_one_hid(void) {
    MPI_Win_lock_all(0, win);
    attach(2);
    CHECK(put(word(1)) == MPI_SUCCESS);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_attach(win, mine, 0);
    MPI_Win_detach(win, mine);
    CHECK(MPI_Win_attach(win, mine, sizeof(long)) == MPI_SUCCESS);
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(put(word(0)) == MPI_SUCCESS);
    REFUSED(MPI_ERR_RMA_RANGE, "attached", put(word(1)));
    MPI_Win_unlock_all(win);
}

int main(void) {
    MPI_Comm host;
    MPI_Group world, neighbours;
    int seat;
    begin();
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Comm_group(host, &neighbours);
    MPI_Group_translate_ranks(world, 1, &next, neighbours, &seat);
    is_neighbour = seat != MPI_UNDEFINED;

    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    every_kind_of_epoch();
    memory_that_is_freed_and_reused();
    a_region_that_an_empty_one_hid();
    MPI_Win_free(&win);
    MPI_Free_mem(mine);
    return end();
}

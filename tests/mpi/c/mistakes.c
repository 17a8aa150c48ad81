/* Each mistake gets its class and a message with the values, changes no byte, and leaves the window usable. */
#include <limits.h>
#include <sys/mman.h>

#include "flavours.h"

static long data[2 * WORDS], result[2 * WORDS];

/* On a dynamic window it may be the target that notices, and the next flush that tells. */
static int flushed(int code) {
    return code == MPI_SUCCESS && flavour == MPI_WIN_FLAVOR_DYNAMIC ? MPI_Win_flush(next, win) : code;
}

static int waited(int code, MPI_Request *request) {
    return flushed(code == MPI_SUCCESS ? MPI_Wait(request, MPI_STATUS_IGNORE) : code);
}

/* Every transfer with these arguments is refused. */
static void refuse_transfers(int class, const char *words, int count, int to, MPI_Aint at, int copies, MPI_Datatype type) {
    MPI_Request request;
    REFUSED(class, words, flushed(MPI_Put(data, count, MPI_LONG, to, at, copies, type, win)));
    REFUSED(class, words, flushed(MPI_Get_c(result, count, MPI_LONG, to, at, copies, type, win)));
    REFUSED(class, words, flushed(MPI_Accumulate(data, count, MPI_LONG, to, at, copies, type, MPI_SUM, win)));
    REFUSED(class, words, flushed(MPI_Get_accumulate(data, count, MPI_LONG, result, count, MPI_LONG, to, at, copies, type, MPI_SUM, win)));
    REFUSED(class, words, flushed(MPIX_Put_notify(data, count, MPI_LONG, to, at, copies, type, 0, win)));
    REFUSED(class, words, waited(MPI_Rput(data, count, MPI_LONG, to, at, copies, type, win, &request), &request));
    REFUSED(class, words, waited(MPI_Rget(result, count, MPI_LONG, to, at, copies, type, win, &request), &request));
}

static void refuse_one_word(int class, const char *words, int to, MPI_Aint at) {
    long zero = 0;
    refuse_transfers(class, words, 1, to, at, 1, MPI_LONG);
    REFUSED(class, words, flushed(MPI_Fetch_and_op(data, result, MPI_LONG, to, at, MPI_SUM, win)));
    REFUSED(class, words, flushed(MPI_Compare_and_swap(data, &zero, result, MPI_LONG, to, at, win)));
}

static void outside_the_window(void) {
    MPI_Datatype forwards = vector_of(MPI_LONG, 3, WORDS / 2), backwards = vector_of(MPI_LONG, 3, -2);
    const char *size_in_bytes = flavour == MPI_WIN_FLAVOR_DYNAMIC ? "attached" : "512";
    refuse_one_word(MPI_ERR_RMA_RANGE, size_in_bytes, next, word(WORDS));
    refuse_one_word(MPI_ERR_RMA_RANGE, size_in_bytes, next, word(WORDS) - 1);
    refuse_one_word(MPI_ERR_RMA_RANGE, "", next, word(-1));
    refuse_one_word(MPI_ERR_RMA_RANGE, "", next, INTPTR_MAX - 3);
    refuse_transfers(MPI_ERR_RMA_RANGE, size_in_bytes, WORDS + 1, next, word(0), WORDS + 1, MPI_LONG);
    refuse_transfers(MPI_ERR_RMA_RANGE, size_in_bytes, 3, next, word(0), 1, forwards);
    refuse_transfers(MPI_ERR_RMA_RANGE, size_in_bytes, 3, next, word(3), 1, backwards);
    MPI_Type_free(&forwards);
    MPI_Type_free(&backwards);
}

static void bad_datatypes(void) {
    MPI_Datatype type, stale;
    MPI_Type_contiguous(2, MPI_LONG, &type);
    refuse_transfers(MPI_ERR_TYPE, "MPI_Type_commit", 2, next, word(0), 1, type);
    REFUSED(MPI_ERR_TYPE, "MPI_Type_commit", MPI_Put(data, 1, type, next, word(0), 2, MPI_LONG, win));
    stale = committed(type);
    REFUSED(MPI_ERR_TYPE, "predefined", MPI_Fetch_and_op(data, result, type, next, word(0), MPI_SUM, win));
    MPI_Type_free(&type);
    type = vector_of(MPI_LONG, 2, 1);
    refuse_transfers(MPI_ERR_TYPE, "freed", 2, next, word(0), 1, stale);
    refuse_transfers(MPI_ERR_TYPE, "null", 2, next, word(0), 1, MPI_DATATYPE_NULL);
    MPI_Type_free(&type);
}

static void bad_counts_and_ranks(void) {
    char beyond[16];
    snprintf(beyond, sizeof beyond, "%d", size);
    REFUSED(MPI_ERR_TRUNCATE, "24", MPI_Put(data, 3, MPI_LONG, next, word(0), 2, MPI_LONG, win));
    REFUSED(MPI_ERR_TRUNCATE, "24", MPI_Get(result, 2, MPI_LONG, next, word(0), 3, MPI_LONG, win));
    REFUSED(MPI_ERR_TRUNCATE, "24", MPI_Accumulate(data, 3, MPI_LONG, next, word(0), 2, MPI_LONG, MPI_SUM, win));
    REFUSED(MPI_ERR_TRUNCATE, "24", MPI_Get_accumulate(data, 3, MPI_LONG, result, 2, MPI_LONG, next, word(0), 3, MPI_LONG, MPI_SUM, win));
    refuse_transfers(MPI_ERR_COUNT, "-2", -2, next, word(0), 1, MPI_LONG);
    refuse_transfers(MPI_ERR_COUNT, "-5", 1, next, word(0), -5, MPI_LONG);
    /* Eight times this count is 8 again, in 64 bits. */
    MPI_Count wrapping = ((MPI_Count)1 << 61) + 1;
    CHECK(MPI_Put_c(data, wrapping, MPI_LONG, next, word(0), wrapping, MPI_LONG, win) != MPI_SUCCESS);
    CHECK(MPI_Put_c(data, wrapping, MPI_LONG, next, word(0), 1, MPI_LONG, win) != MPI_SUCCESS);
    refuse_one_word(MPI_ERR_RANK, beyond, size, word(0));
    refuse_one_word(MPI_ERR_RANK, "-7", -7, word(0));
    REFUSED(MPI_ERR_RANK, beyond, MPI_Win_flush(size, win));
    REFUSED(MPI_ERR_BUFFER, "0x0", MPI_Put(NULL, 1, MPI_LONG, next, word(0), 1, MPI_LONG, win));
    REFUSED(MPI_ERR_BUFFER, "null", MPI_Fetch_and_op(data, NULL, MPI_LONG, next, word(0), MPI_SUM, win));
}

static void never_called(void *in, void *inout, int *length, MPI_Datatype *type) { CHECK(0); }

static void operations_that_do_not_fit(void) {
    MPI_Op own;
    MPI_Op_create(never_called, 1, &own);
    REFUSED(MPI_ERR_OP, "f64", MPI_Accumulate(data, 1, MPI_DOUBLE, next, word(0), 1, MPI_DOUBLE, MPI_BXOR, win));
    REFUSED(MPI_ERR_OP, "maxloc", MPI_Fetch_and_op(data, result, MPI_LONG, next, word(0), MPI_MAXLOC, win));
    REFUSED(MPI_ERR_OP, "program defined", MPI_Accumulate(data, 1, MPI_LONG, next, word(0), 1, MPI_LONG, own, win));
    REFUSED(MPI_ERR_OP, "null", MPI_Accumulate(data, 1, MPI_LONG, next, word(0), 1, MPI_LONG, MPI_OP_NULL, win));
    REFUSED(MPI_ERR_TYPE, "f64", MPI_Accumulate(data, 1, MPI_DOUBLE, next, word(0), 1, MPI_LONG, MPI_SUM, win));
    REFUSED(MPI_ERR_TYPE, "f64", MPI_Compare_and_swap(data, data, result, MPI_DOUBLE, next, word(0), win));
    MPI_Op_free(&own);
}

static void outside_an_epoch(void) {
    refuse_one_word(MPI_ERR_RMA_SYNC, "epoch", next, word(0));
    REFUSED(MPI_ERR_RMA_SYNC, "lock", MPI_Win_unlock(next, win));
    REFUSED(MPI_ERR_RMA_SYNC, "lock", MPI_Win_unlock_all(win));
    REFUSED(MPI_ERR_RMA_SYNC, "", MPI_Win_flush(next, win));
    REFUSED(MPI_ERR_RMA_SYNC, "start", MPI_Win_complete(win));
    REFUSED(MPI_ERR_RMA_SYNC, "post", MPI_Win_wait(win));
}

static void bad_synchronisation(void) {
    REFUSED(MPI_ERR_LOCKTYPE, "17", MPI_Win_lock(17, next, 0, win));
    REFUSED(MPI_ERR_ASSERT, "MPI_MODE_NOCHECK", MPI_Win_lock_all(MPI_MODE_NOPUT, win));
    REFUSED(MPI_ERR_RANK, "", MPI_Win_lock(MPI_LOCK_SHARED, size, 0, win));
    outside_an_epoch();
    MPI_Win_fence(0, win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    outside_an_epoch();

    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, win);
    refuse_one_word(MPI_ERR_RMA_SYNC, "", next, word(0));
    REFUSED(MPI_ERR_RMA_SYNC, "", MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, win));
    REFUSED(MPI_ERR_RMA_SYNC, "MPI_Win_free", MPI_Win_free(&win));
    CHECK(MPI_Win_unlock(rank, win) == MPI_SUCCESS);
}

static void every_mistake(void) {
    MPI_Count notifications;
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    for (int i = 0; i < LENGTH(data); i++) data[i] = 7, result[i] = 9;
    bad_synchronisation();
    MPI_Win_lock_all(0, win);
    outside_the_window();
    bad_datatypes();
    bad_counts_and_ranks();
    operations_that_do_not_fit();
    if (flavour == MPI_WIN_FLAVOR_DYNAMIC) REFUSED(MPI_ERR_RMA_ATTACH, "", MPI_Win_attach(win, mine + 1, 8));
    else REFUSED(MPI_ERR_RMA_FLAVOR, "", MPI_Win_attach(win, data, 8));

    CHECK(MPI_Put(data, 1, MPI_LONG, next, word(5), 1, MPI_LONG, win) == MPI_SUCCESS);
    CHECK(MPI_Win_unlock_all(win) == MPI_SUCCESS);
    settle();
    for (int i = 0; i < WORDS; i++) CHECK(mine[i] == (i == 5 ? 7 : 0));
    for (int i = 0; i < LENGTH(result); i++) CHECK(result[i] == 9);
    CHECK(MPIX_Win_notify_test(win, 0, &notifications) == MPI_SUCCESS && notifications == 0);

    if (flavour != MPI_WIN_FLAVOR_DYNAMIC) return;
    MPI_Win_detach(win, mine);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock_all(0, win);
    refuse_one_word(MPI_ERR_RMA_RANGE, "attached", next, word(0));
    CHECK(MPI_Win_unlock_all(win) == MPI_SUCCESS);
    settle();
    CHECK(mine[0] == 0);
}

static void one_rank_cannot_make_its_part(void) {
    int culprit = rank == size - 1;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    REFUSED(MPI_ERR_NO_MEM, "", MPI_Win_allocate(culprit ? (MPI_Aint)1 << 60 : 8, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &mine, &win));
    REFUSED(MPI_ERR_SIZE, culprit ? "-8" : "", MPI_Win_create(data, culprit ? -8 : 8, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win));
    REFUSED(MPI_ERR_DISP, "", MPI_Win_create(data, 8, !culprit, MPI_INFO_NULL, MPI_COMM_WORLD, &win));
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
}

/* Read as unsigned, the count would fit this window, none of whose bytes may be touched. */
static void a_negative_count_on_a_huge_window(void) {
    MPI_Aint bytes = (MPI_Aint)1 << 32;
    void *base = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(base != MAP_FAILED);
    MPI_Win_create(base, bytes, 1, MPI_INFO_NULL, MPI_COMM_SELF, &win);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, win);
    REFUSED(MPI_ERR_COUNT, "negative", MPI_Put(data, INT_MIN, MPI_BYTE, 0, 0, INT_MIN, MPI_BYTE, win));
    REFUSED(MPI_ERR_COUNT, "negative", MPI_Get(result, -1, MPI_BYTE, 0, 0, -1, MPI_BYTE, win));
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
    munmap(base, bytes);
}

int main(void) {
    begin();
    a_negative_count_on_a_huge_window();
    one_rank_cannot_make_its_part();
    on_each_flavour(every_mistake);
    return end();
}

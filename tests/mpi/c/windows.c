/* The one-sided calls pass their arguments on, and a window tells what it is. */
#include "flavours.h"

#include <pthread.h>

static void *attribute(int key) {
    void *value;
    int found;
    MPI_Win_get_attr(win, key, &value, &found);
    CHECK(found);
    return value;
}

static void describes_itself(void) {
    int dynamic = flavour == MPI_WIN_FLAVOR_DYNAMIC, members, found, length = MPI_MAX_OBJECT_NAME;
    char text[MPI_MAX_OBJECT_NAME];
    MPI_Group group;
    MPI_Info info;
    CHECK(attribute(MPI_WIN_BASE) == (dynamic ? MPI_BOTTOM : mine));
    CHECK(*(MPI_Aint *)attribute(MPI_WIN_SIZE) == (dynamic ? 0 : WORDS * (MPI_Aint)sizeof(long)));
    CHECK(*(int *)attribute(MPI_WIN_DISP_UNIT) == 1);
    CHECK(*(int *)attribute(MPI_WIN_CREATE_FLAVOR) == flavour);
    CHECK(*(int *)attribute(MPI_WIN_MODEL) == MPI_WIN_UNIFIED);

    MPI_Win_get_info(win, &info);
    MPI_Info_get_string(info, "accumulate_ordering", &length, text, &found);
    CHECK(found && !strcmp(text, "rar,raw,war,waw"));
    MPI_Win_set_info(win, info);
    MPI_Info_free(&info);
    MPI_Win_set_name(win, "halo  ");
    MPI_Win_get_name(win, text, &length);
    CHECK(length == 4 && !strcmp(text, "halo"));
    MPI_Win_get_group(win, &group);
    MPI_Group_size(group, &members);
    CHECK(members == size);
    MPI_Group_free(&group);

    /* Empty regions overlap nothing, and their going leaves the rest attached. */
    for (int i = 0; i < 3 && flavour == MPI_WIN_FLAVOR_DYNAMIC; i++) MPI_Win_attach(win, mine + i / 2, 0);
    for (int i = 0; i < 3 && flavour == MPI_WIN_FLAVOR_DYNAMIC; i++) MPI_Win_detach(win, mine + i / 2);
    long fetched = 1;
    MPI_Win_fence(0, win);
    MPI_Get(&fetched, 1, MPI_LONG, next, word(0), 1, MPI_LONG, win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    CHECK(fetched == 0);

    if (flavour != MPI_WIN_FLAVOR_SHARED) return;
    MPI_Aint bytes, unit;
    long *first;
    MPI_Win_shared_query_c(win, MPI_PROC_NULL, &bytes, &unit, &first);
    CHECK(first + rank * WORDS == mine && bytes == WORDS * sizeof(long) && unit == 1);
}

static void moves_data_in_every_epoch(void) {
    MPI_Group origin = group_of(previous), target = group_of(next);
    MPI_Datatype alternate = vector_of(MPI_LONG, 2, 2);
    long data[] = {10 + rank, 20 + rank}, got[3] = {0};
    int closed = 0;

    MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
    MPI_Put(data, 2, MPI_LONG, next, word(1), 1, alternate, win);
    MPI_Put(NULL, 2, MPI_LONG, MPI_PROC_NULL, 1 << 30, 2, MPI_LONG, win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    CHECK(mine[1] == 10 + previous && mine[2] == 0 && mine[3] == 20 + previous);

    MPI_Win_post(origin, 0, win);
    MPI_Win_start(target, 0, win);
    MPI_Accumulate_c(data, 2, MPI_LONG, next, word(1), 2, MPI_LONG, MPI_SUM, win);
    MPI_Win_complete(win);
    while (!closed) MPI_Win_test(win, &closed);
    CHECK(mine[1] == 2 * (10 + previous) && mine[2] == 20 + previous);

    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, win);
    MPI_Get(got, 1, alternate, next, word(1), 2, MPI_LONG, win);
    MPI_Type_free(&alternate);
    MPI_Win_unlock(next, win);
    CHECK(got[0] == 2 * data[0] && got[1] == 0 && got[2] == data[1]);

    MPI_Win_lock(MPI_LOCK_SHARED, MPI_PROC_NULL, 0, win);
    MPI_Win_unlock(MPI_PROC_NULL, win);
    MPI_Group_free(&origin);
    MPI_Group_free(&target);
}

static void moves_one_element_of_each_size(void) {
    MPI_Datatype types[] = {MPI_CHAR, MPI_SHORT, MPI_FLOAT, MPI_DOUBLE, MPI_DOUBLE_INT, MPI_LONG_DOUBLE, MPI_COMPLEX32};
    unsigned char data[32], got[33], *last = (unsigned char *)&mine[WORDS] - 1;
    for (int t = 0, bytes; t < LENGTH(types); t++) {
        MPI_Type_size(types[t], &bytes);
        for (int i = 0; i < 32; i++) data[i] = 32 * t + i + 1;
        memset(got, 0, sizeof got);
        MPI_Win_fence(0, win);
        MPI_Put(data, 1, types[t], next, word(WORDS) - bytes, 1, types[t], win);
        MPI_Win_fence(0, win);
        MPI_Get(got, 1, types[t], next, word(WORDS) - bytes, 1, types[t], win);
        MPI_Win_fence(0, win);
        CHECK(!memcmp(last - bytes + 1, data, bytes) && last[-bytes] == 0 && !memcmp(got, data, bytes) && got[bytes] == 0);
    }
}

static void fetches_in_order(void) {
    long five = 5, six = 6, ten = 10, old[6];
    MPI_Request requests[5];
    MPI_Win_lock_all(0, win);
    MPI_Get_accumulate(&five, 0, MPI_BYTE, old, 0, MPI_BYTE, next, word(0), 0, MPI_BYTE, MPI_SUM, win);
    MPI_Fetch_and_op(&five, &old[0], MPI_LONG, next, word(0), MPI_SUM, win);
    MPI_Get_accumulate(&five, 1, MPI_LONG, &old[1], 1, MPI_LONG, next, word(0), 1, MPI_LONG, MPI_SUM, win);
    MPI_Compare_and_swap(&six, &ten, &old[2], MPI_LONG, next, word(0), win);
    MPI_Fetch_and_op(NULL, &old[3], MPI_LONG, next, word(0), MPI_NO_OP, win);
    MPI_Raccumulate(&ten, 1, MPI_LONG, next, word(0), 1, MPI_LONG, MPI_PROD, win, &requests[0]);
    MPI_Rget_accumulate(NULL, 0, MPI_DATATYPE_NULL, &old[4], 1, MPI_LONG, next, word(0), 1, MPI_LONG, MPI_NO_OP, win, &requests[1]);
    MPI_Rput(&six, 1, MPI_LONG, next, word(1), 1, MPI_LONG, win, &requests[2]);
    MPI_Win_flush_local(next, win);
    MPI_Win_flush_all(win);
    MPI_Rget(&old[5], 1, MPI_LONG, next, word(1), 1, MPI_LONG, win, &requests[3]);
    MPI_Rget(&five, 1, MPI_LONG, MPI_PROC_NULL, 0, 1, MPI_LONG, win, &requests[4]);
    MPI_Waitall(5, requests, MPI_STATUSES_IGNORE);
    CHECK(!memcmp(old, (long[]){0, 5, 10, 6, 60, 6}, sizeof old) && five == 5);
    MPI_Win_unlock_all(win);
}

static void notifies(void) {
    long data = 40 + rank, got;
    MPI_Count value;
    MPI_Win_lock_all(0, win);
    MPIX_Put_notify(&data, 1, MPI_LONG, next, word(2), 1, MPI_LONG, 3, win);
    MPIX_Win_notify_wait(win, 3, 1, &value);
    CHECK(value == 1 && mine[2] == 40 + previous);
    MPI_Win_flush(next, win);
    MPIX_Get_notify_c(&got, 1, MPI_LONG, next, word(2), 1, MPI_LONG, 4, win);
    MPIX_Win_notify_wait(win, 4, 1, NULL);
    mine[2] = -1;
    MPIX_Win_notify_reset(win, 3, &value);
    CHECK(value == 1);
    MPIX_Win_notify_test(win, 3, &value);
    MPI_Win_unlock_all(win);
    CHECK(value == 0 && got == data);
}

static void counts(void) {
    const char *paths[] = {"mapped", "cross-memory", "rdma", "pack-rdma", "active-message", "pack-active-message"};
    long data[3] = {0};
    char name[64], peer[64];
    MPI_Count value, before, operations = 0;
    snprintf(peer, sizeof peer, "peers.%d.bytes", next);
    MPIX_Get_counter(peer, &before);
    MPI_Win_fence(0, win);
    MPI_Put(data, 3, MPI_LONG, next, word(0), 3, MPI_LONG, win);
    MPI_Accumulate(data, 2, MPI_LONG, next, word(3), 2, MPI_LONG, MPI_SUM, win);
    MPI_Win_fence(0, win);
    for (int i = 0; i < LENGTH(paths); i++) {
        snprintf(name, sizeof name, "paths.%s.operations", paths[i]);
        MPIX_Win_get_counter(win, name, &value);
        operations += value;
    }
    CHECK(operations == 2);
    CHECK(MPIX_Win_get_counter(win, peer, &value) == MPI_SUCCESS && value == 40);
    CHECK(MPIX_Get_counter(peer, &value) == MPI_SUCCESS && value == before + 40);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    REFUSED(MPI_ERR_ARG, "pack-rdma", MPIX_Win_get_counter(win, "paths.fast.bytes", &value));
}

enum { THREADS = 4, ROUNDS = 200 };

static void *add_through_fresh_types(void *unused) {
    static const long ones[] = {1, 1};
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Datatype type = vector_of(MPI_LONG, 2, 3);
        MPI_Accumulate(ones, 2, MPI_LONG, next, word(0), 1, type, MPI_SUM, win);
        MPI_Type_free(&type);
        if (round % 50 == 0) MPI_Win_flush(next, win);
    }
    return unused;
}

/* Like calls in a row take a way of their own, which must still see each mistake. */
static void takes_bursts(void) {
    long values[WORDS], got[WORDS];
    int checked_here = flavour != MPI_WIN_FLAVOR_DYNAMIC;
    for (int i = 0; i < WORDS; i++) values[i] = 100 * rank + i;
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, win);
    for (int round = 0; round < 20; round++) {
        for (int i = 0; i < WORDS; i++) CHECK(!MPI_Put(values + i, 1, MPI_LONG, next, word(i), 1, MPI_LONG, win));
        if (checked_here) REFUSED(MPI_ERR_RMA_RANGE, "512", MPI_Put(values, 1, MPI_LONG, next, word(WORDS) - 7, 1, MPI_LONG, win));
        MPI_Win_flush(next, win);
        for (int i = 0; i < 9 * WORDS; i++)
            CHECK(!MPI_Accumulate(values + i % WORDS, 1, MPI_LONG, next, word(i % WORDS), 1, MPI_LONG, MPI_SUM, win));
        REFUSED(MPI_ERR_OP, "", MPI_Accumulate(values, 8, MPI_C_BOOL, next, word(0), 8, MPI_C_BOOL, MPI_SUM, win));
        MPI_Win_flush(next, win);
        memset(got, 0, sizeof got);
        for (int i = 0; i < WORDS; i++) CHECK(!MPI_Get(got + i, 1, MPI_LONG, next, word(WORDS - 1 - i), 1, MPI_LONG, win));
        if (checked_here) REFUSED(MPI_ERR_RMA_RANGE, "", MPI_Get(got, 1, MPI_LONG, next, -1, 1, MPI_LONG, win));
        MPI_Win_flush(next, win);
        for (int i = 0; i < WORDS; i++) CHECK(got[i] == 10 * values[WORDS - 1 - i]);
    }
    for (int i = 0; i < WORDS; i++) MPI_Put(values + i, 1, MPI_LONG, next, word(i), 1, MPI_LONG, win);
    MPI_Win_unlock_all(win);
    REFUSED(MPI_ERR_RMA_SYNC, "", MPI_Put(got, 1, MPI_LONG, next, word(0), 1, MPI_LONG, win));
    settle();
    for (int i = 0; i < WORDS; i++) CHECK(mine[i] == 100 * previous + i);
}

static void serves_threads(void) {
    pthread_t threads[THREADS];
    MPI_Win_lock_all(0, win);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, add_through_fresh_types, NULL);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    MPI_Win_unlock_all(win);
    settle();
    CHECK(mine[0] == THREADS * ROUNDS && mine[1] == 0 && mine[3] == THREADS * ROUNDS);
}

int main(void) {
    begin();
    void (*tests[])(void) = {describes_itself, moves_data_in_every_epoch, moves_one_element_of_each_size,
                             fetches_in_order, notifies, counts, takes_bursts, serves_threads};
    for (int i = 0; i < LENGTH(tests); i++) on_each_flavour(tests[i]);
    return end();
}

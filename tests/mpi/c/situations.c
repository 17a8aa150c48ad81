/* Situations in which MPI libraries have been seen to fail. The argument is a file that all hosts can map. */
#include "check.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

static MPI_Win win;

static void expose(void *base, MPI_Aint bytes, int unit) {
    MPI_Win_create(base, bytes, unit, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
}

static void accumulate_through_an_irregular_type_with_empty_blocks(void) {
    enum { BLOCKS = 21000, PITCH = 6 };
    static int lengths[BLOCKS], starts[BLOCKS], values[3 * BLOCKS], expected[PITCH * BLOCKS], memory[PITCH * BLOCKS];
    int count = 0;
    MPI_Datatype type;
    for (int block = 0; block < BLOCKS; block++) {
        lengths[block] = block % 4;
        starts[block] = PITCH * block + block % 3;
        for (int i = 0; i < lengths[block]; i++, count++) expected[starts[block] + i] = values[count] = count + 1;
    }
    MPI_Type_indexed(BLOCKS, lengths, starts, MPI_INT, &type);
    expose(memory, sizeof memory, sizeof(int));
    MPI_Win_fence(0, win);
    MPI_Accumulate(values, count, MPI_INT, next, 0, 1, committed(type), MPI_SUM, win);
    MPI_Type_free(&type);
    MPI_Win_fence(0, win);
    MPI_Win_free(&win);
    CHECK(!memcmp(memory, expected, sizeof memory));
}

static void allocate_odd_sizes(void) {
    for (int bytes = 1; bytes < 80; bytes += 13) {
        char *base;
        MPI_Win_allocate(bytes + rank, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
        CHECK((uintptr_t)base % 64 == 0);
        MPI_Win_free(&win);
    }
}

static void fetch_on_a_window_of_one_rank(void) {
    long counter = 30, step = 3, old;
    MPI_Win_create(&counter, sizeof counter, 1, MPI_INFO_NULL, MPI_COMM_SELF, &win);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
    MPI_Fetch_and_op(&step, &old, MPI_LONG, 0, 0, MPI_SUM, win);
    MPI_Win_unlock(0, win);
    CHECK(old == 30 && counter == 33);
    MPI_Win_free(&win);
}

static void put_into_many_attached_regions(void) {
    enum { REGIONS = 1200 };
    static MPI_Aint regions[REGIONS][600], addresses[REGIONS];
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    for (int i = 0; i < REGIONS; i++) {
        MPI_Win_attach(win, regions[i], sizeof(MPI_Aint));
        MPI_Get_address(regions[i], &addresses[i]);
    }
    MPI_Sendrecv_replace(addresses, REGIONS, MPI_AINT, previous, 0, next, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Win_fence(0, win);
    for (int i = 0; i < REGIONS; i++) MPI_Put(&addresses[i], 1, MPI_AINT, next, addresses[i], 1, MPI_AINT, win);
    MPI_Win_fence(0, win);
    for (int i = 0; i < REGIONS; i++) {
        CHECK(regions[i][0] == (MPI_Aint)regions[i]);
        MPI_Win_detach(win, regions[i]);
    }
    MPI_Win_free(&win);
}

/* Rank 1's window is a file that rank 0 maps too, so rank 0 sees the target's memory without MPI. */
static void through_a_file(const char *path) {
    enum { WORDS = 1 << 18 };
    static long data[WORDS];
    int file = open(path, O_RDWR);
    CHECK(ftruncate(file, sizeof data) == 0);
    volatile long *seen = mmap(NULL, sizeof data, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    expose((void *)seen, rank == 1 ? sizeof data : 0, sizeof(long));

    if (rank == 0) {
        variant = "when a flush has returned";
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, win);
        for (long round = 1; round <= 300; round++) {
            int words = round % 60 ? 1 : WORDS;
            for (int i = 0; i < words; i++) data[i] = round;
            MPI_Put(data, words, MPI_LONG, 1, 0, words, MPI_LONG, win);
            MPI_Win_flush(1, win);
            for (int i = words - 1; i >= 0; i--) CHECK(seen[i] == round);
        }
        MPI_Win_unlock(1, win);
        variant = "";
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
        MPI_Accumulate((long[]){-1}, 1, MPI_LONG, 1, 1, 1, MPI_LONG, MPI_REPLACE, win);
        MPI_Win_unlock(1, win);
        seen[0] = -1;
    }
    /* The target stays outside MPI until the origin has ended both epochs. */
    while (seen[0] != -1) usleep(1000);
    CHECK(seen[1] == -1);
    MPI_Win_free(&win);
}

static void poll_one_window_while_another_is_read(void) {
    int flag = 0, secret = 50 + rank, seen = 0;
    MPI_Aint address = (MPI_Aint)&secret;
    MPI_Win other;
    expose(&flag, sizeof flag, 1);
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &other);
    MPI_Win_attach(other, &secret, sizeof secret);
    MPI_Bcast(&address, 1, MPI_AINT, 0, MPI_COMM_WORLD);
    MPI_Win_lock_all(0, win);
    if (rank == 1) {
        usleep(20000);
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, other);
        MPI_Get(&seen, 1, MPI_INT, 0, address, 1, MPI_INT, other);
        MPI_Win_unlock(0, other);
        MPI_Accumulate(&seen, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_REPLACE, win);
    }
    while (!seen) {
        MPI_Fetch_and_op(NULL, &seen, MPI_INT, 0, 0, MPI_NO_OP, win);
        MPI_Win_flush(0, win);
    }
    MPI_Win_unlock_all(win);
    CHECK(seen == 50);
    MPI_Win_free(&win);
    MPI_Win_free(&other);
}

static void wait_for_a_strided_get_without_a_flush(void) {
    enum { COUNT = 400, STRIDE = 5 };
    static int memory[COUNT * STRIDE], got[COUNT * STRIDE];
    MPI_Datatype type = vector_of(MPI_INT, COUNT, STRIDE);
    MPI_Request request;
    for (int i = 0; i < LENGTH(memory); i++) memory[i] = i + rank + 1;
    expose(memory, sizeof memory, 1);
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, win);
    MPI_Rget(got, 1, type, next, 0, 1, type, win, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < LENGTH(got); i++) CHECK(got[i] == (i % STRIDE ? 0 : i + next + 1));
    MPI_Win_unlock(next, win);
    MPI_Type_free(&type);
    MPI_Win_free(&win);
}

static void put_and_accumulate_from_the_bottom(void) {
    struct record { short kind; int kept; double mass; } record = {0, 4, 0};
    static short kind = 9;
    double mass = 1.25;
    MPI_Datatype fields[] = {MPI_SHORT, MPI_DOUBLE}, absolute, relative, mass_alone;
    MPI_Aint addresses[] = {(MPI_Aint)&kind, (MPI_Aint)&mass}, offsets[] = {0, offsetof(struct record, mass)};
    MPI_Type_create_struct(2, (int[]){1, 1}, addresses, fields, &absolute);
    MPI_Type_create_struct(2, (int[]){1, 1}, offsets, fields, &relative);
    MPI_Type_create_hindexed_block(1, 1, &addresses[1], MPI_DOUBLE, &mass_alone);
    expose(&record, sizeof record, 1);
    MPI_Win_fence(0, win);
    MPI_Put(MPI_BOTTOM, 1, committed(absolute), next, 0, 1, committed(relative), win);
    MPI_Win_fence(0, win);
    MPI_Accumulate(MPI_BOTTOM, 1, committed(mass_alone), next, offsets[1], 1, MPI_DOUBLE, MPI_SUM, win);
    MPI_Win_fence(0, win);
    CHECK(record.kind == 9 && record.kept == 4 && record.mass == 2.5);
    MPI_Win_free(&win);
}

int main(int argc, char **argv) {
    begin();
    CHECK(argc == 2);
    accumulate_through_an_irregular_type_with_empty_blocks();
    allocate_odd_sizes();
    fetch_on_a_window_of_one_rank();
    put_into_many_attached_regions();
    through_a_file(argv[1]);
    poll_one_window_while_another_is_read();
    wait_for_a_strided_get_without_a_flush();
    put_and_accumulate_from_the_bottom();
    return end();
}

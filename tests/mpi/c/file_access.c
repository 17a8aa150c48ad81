/* Every form of access moves the right bytes, and the pointers, atomic mode and external32 do as MPI says. */
#include "files.h"
#include <pthread.h>

enum { N = 6000, BLOCK = 3 };
static int data[N], found[N], all[8 * N];

static void fill(int salt) {
    for (int i = 0; i < N; i++) data[i] = salt * 1000000 + (i / BLOCK * size + rank) * BLOCK + i % BLOCK;
    memset(found, 0, sizeof found);
}

#define WAITED(call) (call || MPI_Wait(&request, status))
#define FORMS(verb)                                                                                              \
    static int verb##_by(int form, MPI_File f, int *b, MPI_Status *status) {                                     \
        MPI_Request request;                                                                                     \
        OK(MPI_File_seek(f, 0, MPI_SEEK_SET));                                                                   \
        switch (form) {                                                                                          \
        case 0: return MPI_File_##verb(f, b, N, MPI_INT, status);                                                \
        case 1: return MPI_File_##verb##_all_c(f, b, N, MPI_INT, status);                                        \
        case 2: return MPI_File_##verb##_at_c(f, 0, b, N, MPI_INT, status);                                      \
        case 3: return MPI_File_##verb##_at_all(f, 0, b, N, MPI_INT, status);                                    \
        case 4: return WAITED(MPI_File_i##verb(f, b, N, MPI_INT, &request));                                     \
        case 5: return WAITED(MPI_File_i##verb##_all(f, b, N, MPI_INT, &request));                               \
        case 6: return WAITED(MPI_File_i##verb##_at(f, 0, b, N, MPI_INT, &request));                             \
        case 7: return WAITED(MPI_File_i##verb##_at_all(f, 0, b, N, MPI_INT, &request));                         \
        case 8: return MPI_File_##verb##_all_begin(f, b, N, MPI_INT) || MPI_File_##verb##_all_end(f, b, status); \
        default:                                                                                                 \
            return MPI_File_##verb##_at_all_begin(f, 0, b, N, MPI_INT) || MPI_File_##verb##_at_all_end(f, b, status); \
        }                                                                                                        \
    }
FORMS(read)
FORMS(write)

static void every_form_and_the_end_of_the_file(void) {
    MPI_File file = opened("ufs:forms", SCRATCH);
    MPI_Status status;
    CHECK(access("forms", F_OK) == 0);
    hint(file, "cb_buffer_size", "10000");
    for (int form = 0; form < 10; form++) {
        fill(form);
        interleave(file, BLOCK, size);
        OK(write_by(form, file, data, &status));
        CHECK(count_of(&status, MPI_INT) == N);
        CHECK(ask(MPI_File_get_position, file) == ((int[]){N, N, 0, 0, N, N, 0, 0, N, 0})[form]);
        view_ints(file);
        OK(MPI_File_read_at(file, 0, all, size * N, MPI_INT, IGNORE));
        for (int i = 0; i < size * N; i++) CHECK(all[i] == form * 1000000 + i);

        /* The file now ends within rank 0's block number 1000. */
        OK(MPI_File_set_size(file, (1000 * size * BLOCK + 1) * sizeof(int)));
        interleave(file, BLOCK, size);
        OK(read_by(form, file, found, &status));
        int there = 1000 * BLOCK + (rank == 0);
        CHECK(count_of(&status, MPI_INT) == there);
        for (int i = 0; i < N; i++) CHECK(found[i] == (i < there ? data[i] : 0));
        OK(MPI_File_seek(file, -1, MPI_SEEK_END));
        CHECK(ask(MPI_File_get_position, file) == there - 1);
    }
    OK(MPI_File_close(&file));
    CHECK(file == MPI_FILE_NULL && access("forms", F_OK) != 0);
}

/* Another handle writes the holes of a view at the same time, in every way that could rewrite them. */
static void holes_are_never_rewritten(void) {
    MPI_File file = opened("holes", SCRATCH), other = opened("holes", MPI_MODE_WRONLY);
    MPI_Datatype type = vector_of(MPI_INT, N, 2 * size);
    MPI_Request requests[2];
    OK(MPI_File_set_view(file, 8 * rank, MPI_INT, type, "native", MPI_INFO_NULL));
    OK(MPI_File_set_view(other, 8 * rank + 4, MPI_INT, type, "native", MPI_INFO_NULL));
    for (int round = 1; round <= 8; round++) {
        fill(round);
        OK((round & 1 ? MPI_File_iwrite_at : MPI_File_iwrite_at_all)(file, 0, data, N, MPI_INT, &requests[0]));
        OK((round & 2 ? MPI_File_iwrite_at : MPI_File_iwrite_at_all)(other, 0, data, N, MPI_INT, &requests[1]));
        OK(MPI_Waitall(2, requests, MPI_STATUSES_IGNORE));
        MPI_Barrier(WORLD);
        FILE *plain = fopen("holes", "r");
        CHECK(fread(all, sizeof(int), LENGTH(all), plain) == 2u * size * N && !fclose(plain));
        for (int i = 0; i < 2 * size * N; i++) CHECK(all[i] / 1000000 == round);
        MPI_Barrier(WORLD);
    }
    OK(MPI_File_close(&other) || MPI_File_close(&file));
}

static pthread_t program;

static void only_on_the_programs_thread(void *in, void *inout, int *count, MPI_Datatype *type) {
    CHECK(pthread_equal(pthread_self(), program));
}

/* Rank 0 starts collectives and completes an independent write, and only then do the others start. */
static void nonblocking_calls_wait_for_nobody_and_need_no_call(void) {
    MPI_File file = opened("later", SCRATCH);
    MPI_Datatype freed;
    MPI_Request requests[3], reduction;
    MPI_Op op;
    fill(1);
    interleave(file, BLOCK, size);
    program = pthread_self();
    MPI_Op_create(only_on_the_programs_thread, 1, &op);
    if (rank > 0) MPI_Recv(NULL, 0, MPI_INT, previous, 0, WORLD, IGNORE);
    MPI_Type_contiguous(N, MPI_INT, &freed);
    OK(MPI_File_iwrite_all(file, data, 1, committed(freed), &requests[0]));
    MPI_Type_free(&freed);
    OK(MPI_File_iwrite_all(file, data, N, MPI_INT, &requests[1]));
    OK(MPI_File_iwrite_at(file, 2 * N, data, N, MPI_INT, &requests[2]) || MPI_Wait(&requests[2], IGNORE));
    if (next > 0) MPI_Send(NULL, 0, MPI_INT, next, 0, WORLD);
    MPI_Iallreduce(MPI_IN_PLACE, found, 1, MPI_INT, op, WORLD, &reduction);

    /* With no call into MPI, every rank's data comes to be in the file. */
    FILE *plain = fopen("later", "r");
    for (int missing = 1; missing; usleep(1000)) {
        rewind(plain);
        missing = fread(all, sizeof(int), 2 * size * N, plain) != 2u * size * N;
        for (int i = 0; i < 2 * size * N; i++) missing |= all[i] != 1000000 + i % (size * N);
    }
    fclose(plain);
    MPI_Wait(&reduction, IGNORE);
    OK(MPI_File_read_at_all(file, N, found, N, MPI_INT, IGNORE));
    CHECK(!memcmp(found, data, sizeof data));
    OK(MPI_Waitall(2, requests, MPI_STATUSES_IGNORE) || MPI_File_close(&file));
}

static void the_shared_pointer_gives_each_access_its_own_place(void) {
    MPI_File file = opened("shared", SCRATCH);
    MPI_Request request;
    int ordered = size * (size + 1) / 2, seen[4 * 40] = {0};
    view_ints(file);
    for (int i = 0; i < 40; i++) {
        int record[2] = {rank * 40 + i, -1};
        if (i % 2) OK(MPI_File_write_shared(file, record, 2, MPI_INT, IGNORE));
        else OK(MPI_File_iwrite_shared(file, record, 2, MPI_INT, &request) || MPI_Wait(&request, IGNORE));
    }
    int mine[4] = {rank, rank, rank, rank};
    OK(MPI_File_write_ordered(file, mine, rank + 1, MPI_INT, IGNORE));
    OK(MPI_File_write_ordered_begin(file, mine, 1, MPI_INT) || MPI_File_write_ordered_end(file, mine, IGNORE));
    CHECK(ask(MPI_File_get_position_shared, file) == 80 * size + ordered + size && ask(MPI_File_get_position, file) == 0);
    OK(MPI_File_seek_shared(file, -ordered - size, MPI_SEEK_END));
    OK(MPI_File_read_ordered_begin(file, found, rank + 1, MPI_INT) || MPI_File_read_ordered_end(file, found, IGNORE));
    OK(MPI_File_read_ordered(file, found + rank + 1, 1, MPI_INT, IGNORE));
    for (int i = 0; i < rank + 2; i++) CHECK(found[i] == rank);

    view_ints(file);
    for (int i = 0; i < 40; i++) {
        if (i % 2) OK(MPI_File_read_shared(file, found, 2, MPI_INT, IGNORE));
        else OK(MPI_File_iread_shared(file, found, 2, MPI_INT, &request) || MPI_Wait(&request, IGNORE));
        CHECK(found[1] == -1);
        seen[found[0]]++;
    }
    MPI_Allreduce(MPI_IN_PLACE, seen, 40 * size, MPI_INT, MPI_SUM, WORLD);
    for (int i = 0; i < 40 * size; i++) CHECK(seen[i] == 1);

    MPI_Offset end = ask(MPI_File_get_size, file), displacement;
    MPI_File log = opened("shared", MPI_MODE_WRONLY | MPI_MODE_APPEND | MPI_MODE_SEQUENTIAL);
    MPI_Datatype etype, filetype;
    char representation[MPI_MAX_DATAREP_STRING];
    OK(MPI_File_write_ordered(log, "x", 1, MPI_CHAR, IGNORE));
    OK(MPI_File_set_view(log, MPI_DISPLACEMENT_CURRENT, MPI_INT, MPI_INT, "internal", MPI_INFO_NULL));
    OK(MPI_File_get_view(log, &displacement, &etype, &filetype, representation));
    CHECK(displacement == end + size && filetype == MPI_INT && !strcmp(representation, "internal"));
    CHECK(ask(MPI_File_get_position_shared, log) == 0);
    OK(MPI_File_close(&log) || MPI_File_close(&file));
}

/* All ranks write the same scattered places, and no reader sees a mixture. */
static void atomic_accesses_do_not_mix(void) {
    MPI_File file = opened("atomic", SCRATCH);
    MPI_Request request;
    int flag;
    OK(MPI_File_set_view(file, 0, MPI_INT, vector_of(MPI_INT, 200, 5000), "native", MPI_INFO_NULL));
    OK(MPI_File_set_atomicity(file, 1) || MPI_File_get_atomicity(file, &flag));
    CHECK(flag);
    for (int round = 0; round < 100; round++) {
        for (int i = 0; i < 200; i++) data[i] = round * size + rank;
        OK((round % 2 ? MPI_File_iwrite_at : MPI_File_iwrite_at_all)(file, 0, data, 200, MPI_INT, &request));
        OK(MPI_File_read_at(file, 0, memset(found, 0, sizeof found), 200, MPI_INT, IGNORE) || MPI_Wait(&request, IGNORE));
        for (int i = 0; i < 200; i++) CHECK(found[i] == found[0]);
    }
    OK(MPI_File_close(&file));
}

/* A long has 4 bytes there, so a type that counts in longs shrinks, and one that counts in bytes does not. */
static void external32_scales_views_and_converts_data(void) {
    MPI_File file = opened("external", SCRATCH);
    MPI_Datatype t[12];
    MPI_Aint extent;
    MPI_Status status;
    int one[] = {1, 2}, at[] = {0, 3}, block = MPI_DISTRIBUTE_BLOCK, any = MPI_DISTRIBUTE_DFLT_DARG;
    MPI_Type_vector(2, 1, 3, MPI_LONG, &t[0]);
    MPI_Type_create_hvector_c(2, 1, 24, MPI_LONG, &t[1]);
    MPI_Type_indexed(2, one, at, MPI_LONG, &t[2]);
    MPI_Type_create_hindexed(2, one, (MPI_Aint[]){0, 16}, MPI_LONG, &t[3]);
    MPI_Type_create_indexed_block_c(2, 2, (MPI_Count[]){0, 3}, MPI_LONG, &t[4]);
    MPI_Type_create_hindexed_block(2, 2, (MPI_Aint[]){0, 40}, MPI_LONG, &t[5]);
    MPI_Type_create_struct(2, one, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){MPI_DOUBLE, MPI_CHAR}, &t[6]);
    MPI_Type_create_subarray_c(1, (MPI_Count[]){7}, (MPI_Count[]){2}, (MPI_Count[]){1}, MPI_ORDER_C, MPI_LONG, &t[7]);
    MPI_Type_create_darray(size, rank, 1, (int[]){2 * size}, &block, &any, &size, MPI_ORDER_FORTRAN, MPI_LONG, &t[8]);
    MPI_Type_create_resized(MPI_LONG, 0, 13, &t[9]);
    MPI_Type_contiguous(3, t[0], &t[10]);
    MPI_Type_dup(MPI_LONG_INT, &t[11]);
    OK(MPI_File_set_view(file, 0, MPI_LONG, committed(t[8]), "external32", MPI_INFO_NULL));
    for (int i = 0; i < LENGTH(t); i++) {
        OK(MPI_File_get_type_extent(file, t[i], &extent));
        CHECK(extent == ((int[]){16, 28, 20, 24, 20, 48, 10, 28, 8 * size, 13, 48, 8})[i]);
    }

    long values[] = {rank, 0, -2, 0, 3, 0, 4, 0}, back[] = {9, 9, 9, 9, 9};
    OK(MPI_File_write_all(file, values, 1, vector_of(MPI_LONG, 4, 2), &status));
    CHECK(count_of(&status, MPI_LONG) == 4 && ask(MPI_File_get_position, file) == 4);
    REFUSED(MPI_ERR_CONVERSION, "does not fit", MPI_File_write_at_all(file, 0, &(long){1L << 40}, 1, MPI_LONG, IGNORE));
    /* The last rank's last number is cut in two. */
    OK(MPI_File_set_size(file, 16 * size - 2));
    OK(MPI_File_read_at_all_begin(file, 0, back, 5, MPI_LONG) || MPI_File_read_at_all_end(file, back, &status));
    CHECK(count_of(&status, MPI_LONG) == (next ? 4 : 3));
    CHECK(!memcmp(back, (long[]){rank, -2, 3, next ? 4 : 9, 9}, sizeof back));
    view_ints(file);
    OK(MPI_File_read_at(file, 2 * rank, found, 2, MPI_INT, IGNORE));
    CHECK(!memcmp(found, (unsigned char[]){0, 0, 0, rank, 255, 255, 255, 254}, 8));
    OK(MPI_File_close(&file));
}

/* The system calls that read or write, by all ranks so far. */
static long calls(void) {
    long reads, writes;
    FILE *counts = fopen("/proc/self/io", "r");
    CHECK(fscanf(counts, "rchar: %*d wchar: %*d syscr: %ld syscw: %ld", &reads, &writes) == 2 && !fclose(counts));
    MPI_Allreduce(&(long){reads + writes}, &writes, 1, MPI_LONG, MPI_SUM, WORLD);
    return writes;
}

/* /dev/null cannot be mapped, so each piece that is not gathered takes a call. */
static void collective_calls_gather_small_pieces(void) {
    MPI_File file = opened("/dev/null", MPI_MODE_WRONLY);
    interleave(file, 1, size);
    long before = calls();
    OK(MPI_File_write_all(file, data, N, MPI_INT, IGNORE));
    CHECK(calls() - before < N / 2);
    hint(file, "collective_buffering", "false");
    OK(MPI_File_write_all(file, data, N, MPI_INT, IGNORE));
    CHECK(calls() - before >= N * size);
    OK(MPI_File_sync(file) || MPI_File_close(&file));
}

static void independent_calls_batch_small_pieces_of_a_local_file(void) {
    char name[] = "/dev/shm/pieces-XXXXXX";
    MPI_File file;
    close(mkstemp(name));
    OK(MPI_File_open(MPI_COMM_SELF, name, SCRATCH, MPI_INFO_NULL, &file));
    interleave(file, 1, 5);
    long before = calls();
    OK(MPI_File_write_at(file, 0, data, N, MPI_INT, IGNORE) || MPI_File_read_at(file, 0, found, N, MPI_INT, IGNORE));
    CHECK(calls() - before < N / 2 && !memcmp(found, data, sizeof data));
    OK(MPI_File_close(&file));
}

int main(int argc, char **argv) {
    begin_in(argv[1]);
    every_form_and_the_end_of_the_file();
    holes_are_never_rewritten();
    nonblocking_calls_wait_for_nobody_and_need_no_call();
    the_shared_pointer_gives_each_access_its_own_place();
    atomic_accesses_do_not_mix();
    external32_scales_views_and_converts_data();
    collective_calls_gather_small_pieces();
    independent_calls_batch_small_pieces_of_a_local_file();
    return end();
}

/* large sends      Large messages and broadcasts go by RDMA over both rails, whatever their datatypes.
 * large dynamic    So do puts and gets on a dynamic window. */
#include "common.h"

enum { WORDS = 4 * MIB, SPAN = 2 * WORDS, REPEATS = 4, UNTOUCHED = -1 };

/* `WORDS` in blocks, each followed by a gap of its own length. */
typedef struct {
    const char *name;
    int block;
} Shape;

static const Shape CONTIGUOUS = {"contiguous", WORDS}, ROWS = {"rows", 8192}, LONG_ROWS = {"long rows", 16384},
                   SPARSE = {"sparse", 1};
static long *buffer, round_number;
static MPI_Win dynamic;
static MPI_Aint attached;

static MPI_Datatype type_of(Shape shape) {
    MPI_Datatype type;
    MPI_Type_vector(WORDS / shape.block, shape.block, 2 * shape.block, MPI_LONG, &type);
    return committed(type);
}

/* What belongs at `index` once the first `words` have arrived. */
static long expected(Shape shape, long index, long words) {
    long packed = index / (2 * shape.block) * shape.block + index % shape.block;
    return index / shape.block % 2 || packed >= words ? UNTOUCHED : word_of(round_number, packed);
}

static void prepare(Shape shape, int is_source) {
    round_number++;
    for (long i = 0; i < SPAN; i++) buffer[i] = expected(shape, i, is_source ? WORDS : 0);
}

static void check_words(Shape shape, long words) {
    for (long i = 0; i < SPAN; i++) CHECK(buffer[i] == expected(shape, i, words));
}

/* Transfers from rank 0's buffer to rank 1's, but for the get. */
typedef void Transfer(MPI_Datatype first, MPI_Datatype second);

static void send(MPI_Datatype first, MPI_Datatype second) {
    if (rank == 0) MPI_Send(buffer, 1, first, 1, 0, MPI_COMM_WORLD);
    else MPI_Recv(buffer, 1, second, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void send_unexpected(MPI_Datatype first, MPI_Datatype second) {
    if (rank == 1) MPI_Probe(0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    send(first, second);
}

static void broadcast(MPI_Datatype first, MPI_Datatype second) {
    MPI_Bcast(buffer, 1, rank == 0 ? first : second, 0, MPI_COMM_WORLD);
}

static void put(MPI_Datatype first, MPI_Datatype second) {
    MPI_Win_fence(0, dynamic);
    if (rank == 0) MPI_Put(buffer, 1, first, 1, attached, 1, second, dynamic);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, dynamic);
}

static void get(MPI_Datatype first, MPI_Datatype second) {
    MPI_Win_fence(0, dynamic);
    if (rank == 0) MPI_Get(buffer, 1, first, 1, attached, 1, second, dynamic);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, dynamic);
}

static void check_rdma_on_both_rails(Counts spent, long bytes) {
    CHECK(spent.rdma_bytes >= bytes && spent.message_bytes < bytes / 16);
    CHECK(spent.rdma_bytes_of_nic[0] > bytes / 32 && spent.rdma_bytes_of_nic[1] > bytes / 32);
}

/* Returns what it cost. */
static Counts moves(const char *name, Transfer *transfer, Shape first, Shape second) {
    static char text[128];
    snprintf(text, sizeof text, "%s, %s and %s", name, first.name, second.name);
    variant = text;
    MPI_Datatype types[] = {type_of(first), type_of(second)};
    Shape mine = rank == 0 ? first : second;
    prepare(mine, rank == (transfer == get));
    Counts before = counts_now();
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = 0; i < REPEATS; i++) transfer(types[0], types[1]);
    check_words(mine, WORDS);
    MPI_Type_free(&types[0]), MPI_Type_free(&types[1]);
    return spent_since(before);
}

#define BY_RDMA(transfer, first, second) \
    check_rdma_on_both_rails(moves(#transfer, transfer, first, second), REPEATS * WORDS * sizeof(long))

/* The receiver gets an error, nothing lands past its room, and the send ends. */
static void truncates(void) {
    enum { ROOM = WORDS / 2 + 3 };
    variant = "truncated";
    prepare(CONTIGUOUS, rank == 0);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    Counts before = counts_now();
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = 0; i < REPEATS; i++) {
        if (rank == 0) CHECK(MPI_Send(buffer, WORDS, MPI_LONG, 1, 0, MPI_COMM_WORLD) == MPI_SUCCESS);
        else REFUSED(MPI_ERR_TRUNCATE, "", MPI_Recv(buffer, ROOM, MPI_LONG, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
    }
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
    check_words(CONTIGUOUS, rank == 0 ? WORDS : ROOM);
    check_rdma_on_both_rails(spent_since(before), REPEATS * ROOM * sizeof(long));
}

/* The side that does not issue the RDMA packs or unpacks a sparse type, so that goes by message. */
static void sends(void) {
    BY_RDMA(send, CONTIGUOUS, CONTIGUOUS);
    BY_RDMA(send_unexpected, CONTIGUOUS, CONTIGUOUS);
    BY_RDMA(send, ROWS, CONTIGUOUS);
    BY_RDMA(send, CONTIGUOUS, ROWS);
    BY_RDMA(send, ROWS, LONG_ROWS);
    BY_RDMA(send, CONTIGUOUS, SPARSE);
    moves("send", send, SPARSE, ROWS);
    truncates();
    BY_RDMA(broadcast, CONTIGUOUS, CONTIGUOUS);
}

static void dynamic_accesses(void) {
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &dynamic);
    MPI_Win_attach(dynamic, buffer, SPAN * sizeof(long));
    MPI_Get_address(buffer, &attached);
    MPI_Bcast(&attached, 1, MPI_AINT, 1, MPI_COMM_WORLD);
    BY_RDMA(put, CONTIGUOUS, CONTIGUOUS);
    BY_RDMA(get, CONTIGUOUS, CONTIGUOUS);
    BY_RDMA(put, ROWS, LONG_ROWS);
    BY_RDMA(get, LONG_ROWS, ROWS);
    BY_RDMA(get, SPARSE, CONTIGUOUS);
    moves("put", put, ROWS, SPARSE);
    MPI_Win_detach(dynamic, buffer), MPI_Win_free(&dynamic);
}

int main(int argc, char **argv) {
    begin();
    await_both_rails();
    buffer = malloc(SPAN * sizeof(long));
    if (!strcmp(argv[1], "sends")) sends();
    else dynamic_accesses();
    return end();
}

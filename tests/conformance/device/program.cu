/* A CUDA program over the C library, for a real GPU: its own allocations, kernels and copies. */
#include <cuda.h>
#include <cuda_runtime.h>

#include "check.h"

#define CUDA(call) CHECK((int)(call) == 0)

/* The ints in a part: 16 MiB, so that a copy which has returned early is still under way. */
enum { ROW = 256, ROWS = 16384, COUNT = ROW * ROWS, BYTES = COUNT * sizeof(int) };

__host__ __device__ static int value_of(int owner, int round, int index) {
    return index * 64 + round * 8 + owner % 8;
}

__global__ static void fill(int *to, int owner, int round) {
    int index = blockIdx.x * ROW + threadIdx.x;
    to[index] = value_of(owner, round, index);
}

static void fill_and_wait(int *to, int round) {
    fill<<<ROWS, ROW>>>(to, rank, round);
    CUDA(cudaDeviceSynchronize());
}

/* Checks the ints at `memory`, as CUDA reads them, against a function of the index. */
template <typename Expected> static void expect(const int *memory, Expected expected) {
    static int found[COUNT];
    CUDA(cudaMemcpy(found, memory, BYTES, cudaMemcpyDefault));
    for (int index = 0; index < COUNT; index++) CHECK(found[index] == expected(index));
}

static int *plain(void) {
    int *memory;
    CUDA(cudaMalloc(&memory, BYTES));
    return memory;
}

static int *inside_another(void) {
    int *memory;
    CUDA(cudaMalloc(&memory, 2 * BYTES));
    return memory + 1001;
}

static int *managed(void) {
    int *memory;
    CUDA(cudaMallocManaged(&memory, BYTES));
    return memory;
}

static int *pinned(void) {
    int *memory;
    CUDA(cudaMallocHost(&memory, BYTES));
    return memory;
}

static int *pooled(void) {
    int *memory;
    CUDA(cudaMallocAsync(&memory, BYTES, 0));
    CUDA(cudaStreamSynchronize(0));
    return memory;
}

/* One range of addresses over several allocations, as a pool that grows has. */
static int *virtual_memory(void) {
    const size_t piece = BYTES / 4;
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr base;
    CUDA(cuMemAddressReserve(&base, 2 * BYTES, 0, 0, 0));
    for (size_t offset = 0; offset < BYTES; offset += piece) {
        CUmemGenericAllocationHandle handle;
        CUDA(cuMemCreate(&handle, piece, &properties, 0));
        CUDA(cuMemMap(base + offset, piece, 0, handle, 0));
    }
    CUDA(cuMemSetAccess(base, BYTES, &access, 1));
    return (int *)base;
}

static void transfers(int *part, int *mine, int *spare, MPI_Win win) {
    fill_and_wait(mine, 1);
    MPI_Win_fence(0, win);
    MPI_Put(mine, COUNT, MPI_INT, next, 0, COUNT, MPI_INT, win);
    MPI_Win_fence(0, win);
    expect(part, [](int at) { return value_of(previous, 1, at); });

    /* A face is replaced, and a column beside it is added to. */
    MPI_Datatype face, column = vector_of(MPI_INT, ROWS, ROW);
    MPI_Type_vector(ROWS, ROW / 2, ROW, MPI_INT, &face);
    MPI_Type_commit(&face);
    fill_and_wait(mine, 2);
    MPI_Win_fence(0, win);
    MPI_Put(mine, 1, face, next, 0, 1, face, win);
    MPI_Accumulate(mine + ROW - 1, 1, column, next, ROW - 1, 1, column, MPI_SUM, win);
    MPI_Win_fence(0, win);
    expect(part, [](int at) {
        int before = value_of(previous, 1, at), sent = value_of(previous, 2, at);
        return at % ROW < ROW / 2 ? sent : at % ROW == ROW - 1 ? before + sent : before;
    });
    MPI_Type_free(&face);
    MPI_Type_free(&column);

    /* The program does not wait for its own copies, to the part or to the origin's buffer. */
    fill_and_wait(spare, 3);
    CUDA(cudaMemcpy(part, spare, BYTES, cudaMemcpyDefault));
    MPI_Win_fence(0, win);
    MPI_Get(mine, COUNT, MPI_INT, next, 0, COUNT, MPI_INT, win);
    MPI_Win_fence(0, win);
    expect(mine, [](int at) { return value_of(next, 3, at); });
    fill_and_wait(spare, 4);
    MPI_Win_fence(0, win);
    CUDA(cudaMemcpy(mine, spare, BYTES, cudaMemcpyDefault));
    MPI_Put(mine, COUNT, MPI_INT, next, 0, COUNT, MPI_INT, win);
    MPI_Win_fence(0, win);
    expect(part, [](int at) { return value_of(previous, 4, at); });

    MPI_Sendrecv(mine, COUNT, MPI_INT, previous, 0, spare, COUNT, MPI_INT, next, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    expect(spare, [](int at) { return value_of(next, 4, at); });
    MPI_Allreduce(MPI_IN_PLACE, mine, COUNT, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    expect(mine, [](int at) { return value_of(0, 4, at); });
}

__global__ static void delay(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}

/* A copy or a fill returns while it is still queued behind a kernel, unless something prevents that. */
static void queued_copies(int *part, int *mine, int *spare, MPI_Win win) {
    const long long cycles = 50 * 1000 * 1000;
    fill_and_wait(spare, 5);
    MPI_Win_fence(0, win);
    delay<<<1, 1>>>(cycles);
    CUDA(cudaMemcpy(mine, spare, BYTES, cudaMemcpyDefault));
    MPI_Put(mine, COUNT, MPI_INT, next, 0, COUNT, MPI_INT, win);
    MPI_Win_fence(0, win);
    expect(part, [](int at) { return value_of(previous, 5, at); });

    MPI_Win_fence(0, win);
    delay<<<1, 1>>>(cycles);
    CUDA(cudaMemset(mine, 1, BYTES));
    MPI_Put(mine, COUNT, MPI_INT, next, 0, COUNT, MPI_INT, win);
    MPI_Win_fence(0, win);
    expect(part, [](int) { return 0x01010101; });
}

int main(int argc, char **argv) {
    /* The virtual memory API comes last, since it makes Farside change the whole context. */
    const struct {
        const char *name;
        int *(*allocate)(void);
    } kinds[] = {{"plain", plain},     {"inside", inside_another}, {"pinned", pinned},
                 {"managed", managed}, {"pooled", pooled},         {"virtual", virtual_memory}};
    begin();
    CUDA(cudaSetDevice(0));
    for (const auto &kind : kinds) {
        if (argc > 1 && strcmp(argv[1], kind.name)) continue;
        variant = kind.name;
        int *part = kind.allocate(), *mine = kind.allocate(), *spare = plain();
        MPI_Win win;
        MPI_Win_create(part, BYTES, sizeof *part, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
        transfers(part, mine, spare, win);
        if (kind.allocate != pinned) queued_copies(part, mine, spare, win);
        MPI_Win_free(&win);
    }
    return end();
}

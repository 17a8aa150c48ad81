/* As much of CUDA's driver and HIP's runtime as a put from one word of device memory needs.
 *
 * Like theirs, the program's synchronous copy lands only when the default stream is waited for, unless
 * CUDA has been told otherwise. Built with -DSTUB, it fails every call, as a toolkit's stub does. */
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#ifdef STUB
enum { OK = 34 };
#else
enum { OK = 0 };
#endif
enum { REFUSED = 801, SYNC_MEMOPS = 6, CTX_SYNC_MEMOPS = 0x80, OWN_STREAM = 64 };

/* The word's address faults when it is touched. */
static char *address;
static uint64_t landed, in_flight;
static int is_virtual, has_attribute, waits;
static unsigned context_flags;

void *program_allocate(int by_virtual_memory_api) {
    is_virtual = by_virtual_memory_api, has_attribute = 0;
    return address = mmap(0, 8, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

void program_copy(uint64_t value) {
    in_flight = value;
    if (has_attribute || context_flags & CTX_SYNC_MEMOPS) landed = value;
}

/* The waits for a default stream since the last call. */
int program_waits(void) {
    int count = waits;
    waits = 0;
    return count;
}

static int is_ours(const char *at) { return address && at >= address && at < address + 8; }
static int store(int *to, int value) { return *to = value, OK; }

int cuStreamCreate(uintptr_t *stream, unsigned flags) { return *stream = OWN_STREAM, OK; }
int cuCtxGetFlags(unsigned *flags) { return *flags = context_flags, OK; }
int cuCtxSetFlags(unsigned flags) { return context_flags = flags, OK; }
int cuDeviceGet(int *device, int index) { return store(device, index); }

int cuStreamSynchronize(uintptr_t stream) {
    if (stream != OWN_STREAM) landed = in_flight, waits++;
    return OK;
}

int cuMemcpyAsync(void *to, const char *from, size_t len, uintptr_t stream) {
    memcpy(to, (char *)&landed + (from - address), len);
    return OK;
}

int cuPointerSetAttribute(const int *value, int attribute, const char *at) {
    return is_virtual || attribute != SYNC_MEMOPS ? REFUSED : store(&has_attribute, *value);
}

int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, const char *at) {
    enum { MEMORY_TYPE = 2, DEVICE = 2, RANGE_START = 11, RANGE_SIZE = 12 };
    for (unsigned i = 0; i < count && is_ours(at); i++) {
        if (attributes[i] == MEMORY_TYPE) store(values[i], DEVICE);
        if (attributes[i] == SYNC_MEMOPS) store(values[i], has_attribute);
        if (attributes[i] == RANGE_START) *(char **)values[i] = address;
        if (attributes[i] == RANGE_SIZE) *(size_t *)values[i] = 8;
    }
    return OK;
}

int hipRuntimeGetVersion(int *version) { return store(version, 60000000); }
int hipGetDevice(int *device) { return store(device, 0); }
int hipStreamCreateWithFlags(uintptr_t *stream, unsigned flags) { return cuStreamCreate(stream, flags); }
int hipStreamSynchronize(uintptr_t stream) { return cuStreamSynchronize(stream); }
int hipPointerGetAttributes(int *type, const char *at) { return is_ours(at) ? store(type, 2) : REFUSED; }
int hipMemGetAddressRange(char **start, size_t *len, void *at) { return *start = address, *len = 8, OK; }
int hipMemcpyAsync(void *to, const char *from, size_t len, int kind, uintptr_t stream) {
    return cuMemcpyAsync(to, from, len, stream);
}

#define SUCCEEDS(name) int name(void) { return OK; }
#define REFUSES(name) int name(void) { return REFUSED; }
SUCCEEDS(cuInit) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuCtxPushCurrent_v2) SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(hipGetLastError) SUCCEEDS(hipSetDevice)
REFUSES(hipGetDeviceCount) REFUSES(hipDeviceGetName) REFUSES(hipDeviceGetAttribute) REFUSES(hipDeviceTotalMem)
REFUSES(hipMemGetInfo) REFUSES(hipMalloc) REFUSES(hipMallocManaged) REFUSES(hipHostMalloc) REFUSES(hipFree)
REFUSES(hipHostFree) REFUSES(hipMemsetAsync) REFUSES(hipMemcpy2DAsync) REFUSES(hipMemcpy3DAsync)
REFUSES(hipIpcGetMemHandle) REFUSES(hipIpcOpenMemHandle) REFUSES(hipIpcCloseMemHandle)
REFUSES(hipMemPrefetchAsync) REFUSES(hipMemAdvise)
const char *hipGetErrorString(int status) { return "refused"; }

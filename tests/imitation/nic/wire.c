/* What one process's imitation tells another's, through a file that all hosts of the testbed share.
 *
 * Each endpoint has a port there. A sender leaves its virtual time in it, and the origin of a write or read
 * leaves the bytes that it touches, so that the target can check its registration. */
#include "nic.h"
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PORTS = 1024, ACCESSES = 8192, MAX_NAME = 64 };

struct Port {
    char name[MAX_NAME];
    _Atomic long stamp;
    /* A ring with many writers and one reader. */
    _Atomic size_t announced, taken;
    struct {
        _Atomic size_t ready;
        struct fi_rma_iov bytes;
    } accesses[ACCESSES];
};

static struct Wire {
    _Atomic size_t opened;
    Port ports[PORTS];
} *wire;

static void map_wire(void) {
    int file = open(settings.wire, O_RDWR | O_CLOEXEC);
    if (file < 0 || ftruncate(file, sizeof *wire)) fail("%s: %m", settings.wire);
    wire = mmap(NULL, sizeof *wire, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (wire == MAP_FAILED) fail("%s: %m", settings.wire);
    /* Without this, each fault reads megabytes of the sparse file ahead. */
    madvise(wire, sizeof *wire, MADV_RANDOM);
    close(file);
}

Port *open_port(const void *name, size_t len) {
    if (!wire) map_wire();
    size_t index = wire->opened++;
    if (index >= PORTS || len > MAX_NAME) fail("one run has room for %d endpoints, with names of %d bytes", PORTS, MAX_NAME);
    memcpy(wire->ports[index].name, name, len);
    return &wire->ports[index];
}

/* The newest comes first, since an address can be used again. */
Port *find_port(const void *name, size_t len) {
    for (size_t i = wire->opened; i-- && len <= MAX_NAME;)
        if (!memcmp(wire->ports[i].name, name, len)) return &wire->ports[i];
    return NULL;
}

void stamp_message(Port *to) {
    long stamp = to->stamp;
    while (stamp < counts.hops && !atomic_compare_exchange_weak(&to->stamp, &stamp, counts.hops)) {}
}

long latest_stamp(const Port *port) { return port->stamp; }

bool announce_access(Port *to, const struct fi_rma_iov *bytes, size_t count) {
    /* The other half is for writers that have passed this test at the same time. */
    size_t taken = to->taken;
    if (to->announced - taken > ACCESSES / 2) return false;
    for (size_t i = 0; i < count; i++) {
        size_t number = to->announced++;
        to->accesses[number % ACCESSES].bytes = bytes[i];
        to->accesses[number % ACCESSES].ready = number + 1;
    }
    return true;
}

bool take_access(Port *port, struct fi_rma_iov *bytes) {
    size_t number = port->taken;
    if (port->accesses[number % ACCESSES].ready != number + 1) return false;
    *bytes = port->accesses[number % ACCESSES].bytes;
    port->taken = number + 1;
    return true;
}

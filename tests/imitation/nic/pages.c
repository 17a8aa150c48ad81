/* Pins pages as a NIC's driver does, and tells whether an address still leads to them.
 *
 * io_uring's fixed buffers are long-term pins: the kernel neither moves nor reuses such a page, and a fork
 * copies it at once. So its frame number in /proc/self/pagemap changes only when the program gives the page
 * up, by whatever call. That leaves userfaultfd to the library under test. */
#include "nic.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* io_uring's limits. */
enum { SLOTS = 1 << 14, MAX_PINNED = 1 << 30 };
#define PRESENT (1ull << 63)
#define FRAME ((1ull << 55) - 1)

struct Pin {
    const char *start, *end;
    int holders;
    /* Both are missing where io_uring cannot pin: read-only memory, files on a disk, and over `MAX_PINNED`. */
    int slot;
    uint64_t *frames;
};

static int ring = -1, pagemap;
static size_t page_size;
static bool slot_is_taken[SLOTS];

static void open_ring(void) {
    page_size = sysconf(_SC_PAGESIZE);
    ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0});
    struct io_uring_rsrc_register table = {.nr = SLOTS, .flags = IORING_RSRC_REGISTER_SPARSE};
    if (ring < 0 || syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS2, &table, sizeof table))
        fail("pinning needs io_uring, of Linux 5.19 or later: %m");
    pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (pagemap < 0) fail("/proc/self/pagemap: %m");
}

static bool fill_slot(int slot, const void *start, size_t len) {
    struct iovec bytes = {(void *)start, len};
    struct io_uring_rsrc_update2 update = {.offset = slot, .data = (uintptr_t)&bytes, .nr = 1};
    slot_is_taken[slot] = len;
    if (syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS_UPDATE, &update, sizeof update) == 1) return true;
    slot_is_taken[slot] = false;
    return false;
}

static size_t page_of(const void *address) { return (uintptr_t)address / page_size; }

/* A page that is not present has the frame 0. */
static void read_frames(uint64_t *frames, size_t first, size_t count) {
    ssize_t len = count * sizeof *frames;
    if (pread(pagemap, frames, len, first * sizeof *frames) != len) fail("/proc/self/pagemap: %m");
    for (size_t i = 0; i < count; i++) {
        if (frames[i] & PRESENT && !(frames[i] & FRAME)) fail("reading page frames needs CAP_SYS_ADMIN");
        frames[i] = frames[i] & PRESENT ? frames[i] & FRAME : 0;
    }
}

static bool populate(size_t first, size_t count, int advice) {
    return !syscall(SYS_madvise, first * page_size, count * page_size, advice);
}

/* A page of a shared file can leave the page table and stay the same page, and so can one that the kernel
 * is trying to move. */
static uint64_t frame_after_fault(size_t page) {
    uint64_t frame = 0;
    if (populate(page, 1, MADV_POPULATE_READ)) read_frames(&frame, page, 1);
    return frame;
}

Pin *pin_pages(const void *start, size_t len, bool writable) {
    if (ring < 0) open_ring();
    const bool *free_slot = memchr(slot_is_taken, false, SLOTS);
    if (!free_slot) fail("more than %d ranges are pinned", SLOTS);
    Pin pin = {.start = start, .end = (const char *)start + len, .holders = 1, .slot = free_slot - slot_is_taken};
    size_t first = page_of(start), count = len ? page_of(pin.end - 1) + 1 - first : 0;
    if (len && len <= MAX_PINNED && fill_slot(pin.slot, start, len)) {
        pin.frames = allocate(count * sizeof *pin.frames);
        read_frames(pin.frames, first, count);
        for (size_t i = 0; i < count; i++)
            if (!pin.frames[i]) pin.frames[i] = frame_after_fault(first + i);
    } else if (len <= MAX_PINNED && !populate(first, count, writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ)) {
        return NULL;
    }
    return memcpy(allocate(sizeof pin), &pin, sizeof pin);
}

Pin *share_pin(Pin *pin) {
    pin->holders++;
    return pin;
}

void release_pin(Pin *pin) {
    if (!pin || --pin->holders) return;
    if (pin->frames) fill_slot(pin->slot, NULL, 0);
    free(pin->frames);
    free(pin);
}

bool pin_covers(const Pin *pin, const void *start, size_t len) {
    return pin->start <= (const char *)start && (const char *)start + len <= pin->end;
}

bool pin_is_current(const Pin *pin, const void *start, size_t len) {
    if (!pin->frames || !len) return true;
    uint64_t frames[512];
    size_t end = page_of((const char *)start + len - 1) + 1;
    for (size_t page = page_of(start); page < end;) {
        size_t count = end - page < LENGTH(frames) ? end - page : LENGTH(frames);
        read_frames(frames, page, count);
        for (size_t i = 0; i < count; i++, page++)
            if ((frames[i] ? frames[i] : frame_after_fault(page)) != pin->frames[page - page_of(pin->start)]) return false;
    }
    return true;
}

/* After MADV_FREE the kernel may take the pages at any time. Here it takes them at once. */
EXPORT int madvise(void *start, size_t len, int advice) {
    long status = syscall(SYS_madvise, start, len, advice);
    return !status && advice == MADV_FREE ? syscall(SYS_madvise, start, len, MADV_DONTNEED) : status;
}

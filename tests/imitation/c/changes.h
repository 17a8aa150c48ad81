/* Ways for a program to put new pages behind the same `LEN` bytes of addresses. `CHECK` must be defined. */
#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LEN = 1 << 20, PAGE = 4096, RW = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

static inline void *map_at(void *place, int flags) {
    void *memory = mmap(place, LEN, RW, flags, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

/* These lie far from other mappings, so that no other thread takes the addresses while they are free. */
static inline void *private_memory(void) {
    static char *next = (char *)0x200000000000;
    return map_at(next += 4 * LEN, PRIVATE | MAP_FIXED_NOREPLACE);
}

static inline void *shared_memory(void) { return map_at(NULL, MAP_SHARED | MAP_ANONYMOUS); }

/* malloc first gets enough room that it will not move the break. */
static inline void *memory_below_the_break(void) {
    mallopt(M_MMAP_MAX, 0), mallopt(M_TRIM_THRESHOLD, 1 << 30);
    void *volatile room = malloc(256 << 20);
    free(room);
    CHECK(sbrk(-(intptr_t)sbrk(0) & (PAGE - 1)) != (void *)-1);
    return sbrk(LEN);
}

static inline void *by_munmap(void *memory) {
    CHECK(!munmap(memory, LEN));
    return map_at(memory, PRIVATE | MAP_FIXED_NOREPLACE);
}

static inline void *by_mmap(void *memory) { return map_at(memory, PRIVATE | MAP_FIXED); }

static inline void *by_mremap_onto(void *memory) {
    CHECK(mremap(private_memory(), LEN, LEN, MREMAP_MAYMOVE | MREMAP_FIXED, memory) == memory);
    return memory;
}

static inline void *by_mremap_away(void *memory) {
    CHECK(mremap(memory, LEN, LEN, MREMAP_MAYMOVE | MREMAP_FIXED, private_memory()) != MAP_FAILED);
    return map_at(memory, PRIVATE | MAP_FIXED_NOREPLACE);
}

static inline void *by_mremap_keeping_the_range(void *memory) {
    CHECK(mremap(memory, LEN, LEN, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, private_memory()) != MAP_FAILED);
    return memory;
}

static inline void *by_shrinking_and_growing(void *memory) {
    CHECK(mremap(memory, LEN, LEN / 2, 0) == memory && mremap(memory, LEN / 2, LEN, 0) == memory);
    return memory;
}

static inline void *advised(void *memory, int advice) {
    CHECK(!madvise(memory, LEN, advice));
    return memory;
}

static inline void *by_madv_dontneed(void *memory) { return advised(memory, MADV_DONTNEED); }
static inline void *by_madv_free(void *memory) { return advised(memory, MADV_FREE); }
static inline void *by_madv_remove(void *memory) { return advised(memory, MADV_REMOVE); }

static inline void *by_brk(void *memory) {
    CHECK(sbrk(-LEN) == (char *)memory + LEN && sbrk(LEN) == memory);
    return memory;
}

/* One page in the middle, behind the C library's back. */
static inline void *by_syscall(void *memory) {
    char *page = (char *)memory + LEN / 2;
    CHECK(!syscall(SYS_munmap, page, PAGE));
    CHECK(syscall(SYS_mmap, page, PAGE, RW, PRIVATE | MAP_FIXED_NOREPLACE, -1, 0) == (long)page);
    return memory;
}

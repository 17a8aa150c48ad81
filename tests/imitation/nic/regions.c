/* Registrations, the provider's own cache of them, and the checks on their use. */
#include "nic.h"

typedef struct Region {
    struct fid_mr fid, *real;
    struct Region *next;
    Domain *domain;
    const char *start;
    size_t len;
    bool is_writable, is_bound;
    Pin *pin;
} Region;

static bool cache_is_on(void) {
    const char *most = getenv("FI_MR_CACHE_MAX_COUNT"), *monitor = getenv("FI_MR_CACHE_MONITOR");
    return (!most || atol(most)) && (!monitor || strcmp(monitor, "disabled"));
}

static void evict(Domain *domain, size_t index) {
    release_pin(domain->cache[index]);
    memmove(domain->cache + index, domain->cache + index + 1, (--domain->cached - index) * sizeof(Pin *));
}

void empty_cache(Domain *domain) {
    while (domain->cached) evict(domain, domain->cached - 1);
}

/* The provider's cache has a perfect monitor: it never returns pages that have changed. */
static Pin *pin_through_cache(Domain *domain, const void *start, size_t len, bool writable) {
    for (size_t i = domain->cached; i--;) {
        if (!pin_covers(domain->cache[i], start, len)) continue;
        if (pin_is_current(domain->cache[i], start, len)) return share_pin(domain->cache[i]);
        evict(domain, i);
    }
    Pin *pin = pin_pages(start, len, writable);
    if (!pin) return NULL;
    counts.pins++;
    counts.pinned_bytes += len;
    if (!cache_is_on()) return pin;
    if (domain->cached == LENGTH(domain->cache)) evict(domain, 0);
    return domain->cache[domain->cached++] = share_pin(pin);
}

static int close_region(struct fid *fid) {
    LOCK();
    Region *region = (Region *)fid, **link = &region->domain->regions;
    while (*link != region) link = &(*link)->next;
    *link = region->next;
    int status = fi_close(&region->real->fid);
    release_pin(region->pin);
    free(region);
    return status;
}

static int bind_region(struct fid *fid, struct fid *to, uint64_t flags) {
    if (to->fclass != FI_CLASS_EP || flags) return -FI_EINVAL;
    ((Region *)fid)->is_bound = true;
    return 0;
}

static int control_region(struct fid *fid, int command, void *argument __attribute__((unused))) {
    Region *region = (Region *)fid;
    if (command != FI_ENABLE) return -FI_ENOSYS;
    if (region->domain->mr_mode & FI_MR_ENDPOINT && !region->is_bound) return -FI_EINVAL;
    region->fid.key = region->real->key;
    return 0;
}

static int register_memory(struct fid *fid, const void *start, size_t len, uint64_t access, uint64_t offset,
                           uint64_t key, uint64_t flags, struct fid_mr **out, void *context) {
    static struct fi_ops ops = {.size = sizeof ops, .close = close_region, .bind = bind_region, .control = control_region};
    static uint64_t last_key;
    static uintptr_t last_descriptor;
    LOCK();
    Domain *domain = container_of(((struct fid_domain *)fid)->mr, Domain, mr_ops);
    Region region = {.next = domain->regions, .domain = domain, .start = start, .len = len};
    region.is_writable = access & (FI_RECV | FI_READ | FI_REMOTE_WRITE);
    region.pin = pin_through_cache(domain, start, len, region.is_writable);
    if (!region.pin) return -FI_EFAULT;
    /* The real provider counts from a region's start. A region that starts at 0 makes those offsets addresses. */
    size_t below = domain->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)start : 0;
    if (domain->mr_mode & FI_MR_PROV_KEY) key = ++last_key;
    int status = domain->real_mr_ops->reg(fid, region.start - below, below + len, access, offset, key, flags,
                                          &region.real, context);
    if (status) {
        release_pin(region.pin);
        return status;
    }
    /* No descriptor is given twice, so that of a closed region is never taken for another's. */
    region.fid = (struct fid_mr){{FI_CLASS_MR, context, &ops}, (void *)++last_descriptor, region.real->key};
    if (domain->mr_mode & FI_MR_ENDPOINT) region.fid.key = FI_KEY_NOTAVAIL;
    domain->regions = memcpy(allocate(sizeof region), &region, sizeof region);
    *out = &domain->regions->fid;
    return 0;
}

static int register_vector(struct fid *fid, const struct iovec *iov, size_t count, uint64_t access, uint64_t offset,
                           uint64_t key, uint64_t flags, struct fid_mr **out, void *context) {
    if (count != 1) return -FI_EINVAL;
    return register_memory(fid, iov->iov_base, iov->iov_len, access, offset, key, flags, out, context);
}

static int register_described(struct fid *fid, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **out) {
    return register_vector(fid, attr->mr_iov, attr->iov_count, attr->access, attr->offset, attr->requested_key, flags,
                           out, attr->context);
}

void imitate_registration(Domain *domain, struct fid_domain *fid) {
    domain->real_mr_ops = fid->mr;
    domain->mr_ops = (struct fi_ops_mr){sizeof domain->mr_ops, register_memory, register_vector, register_described};
    fid->mr = &domain->mr_ops;
}

static void check_use(const Region *region, const char *start, size_t len, const char *user) {
    if (start < region->start || start + len > region->start + region->len)
        fail("%s uses %zu bytes at %p, outside its registration of %zu bytes at %p", user, len, start, region->len,
             region->start);
    if (!pin_is_current(region->pin, start, len))
        fail("stale registration: %s uses %zu bytes at %p, whose pages have changed since %zu bytes at %p were registered",
             user, len, start, region->len, region->start);
}

static bool provider_pins(Verb verb, size_t len, bool is_registered) {
    bool is_message = verb == SEND || verb == RECEIVE;
    if (len <= INLINE_SIZE && (verb == SEND || verb == WRITE)) return false;
    if (len <= EAGER_SIZE && is_message && settings.provider.copies_messages) return false;
    return !is_registered || (is_message && settings.provider.pins_messages);
}

void use_local(Domain *domain, Verb verb, const struct iovec *iov, void **descriptors, size_t count) {
    const char *user = (const char *[]){"a send", "a receive", "a write", "a read"}[verb];
    bool stores = verb == RECEIVE || verb == READ;
    for (size_t i = 0; i < count; i++) {
        void *start = iov[i].iov_base, *descriptor = descriptors ? descriptors[i] : NULL;
        size_t len = iov[i].iov_len;
        if (!len) continue;
        const Region *region = descriptor ? domain->regions : NULL;
        while (region && region->fid.mem_desc != descriptor) region = region->next;
        if (!region && descriptor) fail("%s has the descriptor of a region that is closed, or of another NIC", user);
        if (!region && domain->mr_mode & FI_MR_LOCAL) fail("%s of %zu bytes has no descriptor, under FI_MR_LOCAL", user, len);
        if (region) check_use(region, start, len, user);
        if (region && stores && !region->is_writable) fail("%s stores into a region that is only a source", user);
        if (provider_pins(verb, len, region)) release_pin(pin_through_cache(domain, start, len, stores));
    }
}

/* The real provider refuses a key that it does not know. */
void use_remote(Domain *domain, const struct fi_rma_iov *bytes) {
    const Region *region = domain->regions;
    while (region && region->fid.key != bytes->key) region = region->next;
    if (!region || !bytes->len) return;
    uintptr_t base = domain->mr_mode & FI_MR_VIRT_ADDR ? 0 : (uintptr_t)region->start;
    check_use(region, (const char *)(base + bytes->addr), bytes->len, "a peer");
}

/* Sends, writes and reads: the provider's limits, the faults, and the counts.
 *
 * Each becomes a `Work`, which the real provider always completes, and which holds a place in the endpoint's
 * queue until that completion is due. */
#include "nic.h"

enum { MAX_WORK = 1 << 16, MAX_LATE_WRITES = 1024 };
#define COMPLETION_LEVELS (FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)

struct Work {
    /* The real provider's. */
    struct fi_context2 context;
    Work *next;
    Endpoint *endpoint;
    Peer *peer;
    Request request;
    struct iovec iov[MAX_IOV];
    struct fi_rma_iov remote[MAX_IOV];
    /* The data, where the caller has its buffer back before the real provider is done. */
    char *copy;
    size_t len;
    long hop, lands_at;
    bool holds_a_place, has_failed;
};

long last_rdma_hop;
static Work pool[MAX_WORK], *free_work;
static size_t pool_used;

static Work *new_work(Endpoint *endpoint, Peer *peer, const Request *request, size_t len, bool copies) {
    if (!free_work && pool_used == MAX_WORK) fail("more than %d operations are in flight", MAX_WORK);
    Work *work = free_work ? free_work : &pool[pool_used++];
    free_work = work->next;
    *work = (Work){.endpoint = endpoint, .peer = peer, .request = *request, .len = len, .hop = counts.hops};
    for (size_t i = 0; i < request->iov_count; i++) work->iov[i] = request->iov[i];
    for (size_t i = 0; i < request->remote_count; i++) work->remote[i] = request->remote[i];
    if (copies) {
        char *end = work->copy = allocate(len);
        for (size_t i = 0; i < request->iov_count; i++) end = mempcpy(end, work->iov[i].iov_base, work->iov[i].iov_len);
        work->iov[0] = (struct iovec){work->copy, len};
        work->request.iov_count = 1;
    }
    return work;
}

void retire_work(Work *work) {
    work->endpoint->in_flight -= work->holds_a_place;
    work->peer->in_flight -= work->holds_a_place;
    work->peer->unread_failures -= work->has_failed;
    free(work->copy);
    work->next = free_work;
    free_work = work;
}

static ssize_t post(Work *work) {
    static void *no_descriptors[MAX_IOV];
    const Request *r = &work->request;
    Endpoint *endpoint = work->endpoint;
    Port *port = work->peer->port;
    uint64_t flags = (r->flags & ~(FI_INJECT | FI_FENCE | FI_MORE)) | FI_COMPLETION;
    if (r->flags & FI_INJECT && !(flags & COMPLETION_LEVELS)) flags |= FI_INJECT_COMPLETE;
    if (port && r->verb == SEND) stamp_message(port);
    if (port && r->verb != SEND && !announce_access(port, work->remote, r->remote_count)) return -FI_EAGAIN;
    struct fi_msg message = {work->iov, no_descriptors, r->iov_count, r->peer, work, r->data};
    struct fi_msg_tagged tagged = {work->iov, no_descriptors, r->iov_count, r->peer, r->tag, 0, work, r->data};
    struct fi_msg_rma rma = {work->iov, no_descriptors, r->iov_count, r->peer, work->remote, r->remote_count, work, r->data};
    ssize_t status = r->verb == WRITE  ? endpoint->real_rma->writemsg(endpoint->fid, &rma, flags)
                     : r->verb == READ ? endpoint->real_rma->readmsg(endpoint->fid, &rma, flags)
                     : r->is_tagged    ? endpoint->real_tagged->sendmsg(endpoint->fid, &tagged, flags)
                                       : endpoint->real_msg->sendmsg(endpoint->fid, &message, flags);
    work->peer->is_reached = !status;
    return status;
}

/* A write or read completes after a round trip, and a send or a failure at once. */
static void complete(Queue *queue, Work *work, int error) {
    const Request *request = &work->request;
    uint64_t flags = request->verb == WRITE  ? FI_RMA | FI_WRITE
                     : request->verb == READ ? FI_RMA | FI_READ
                                             : FI_SEND | (request->is_tagged ? FI_TAGGED : FI_MSG);
    struct fi_cq_err_entry entry = {.op_context = request->context, .flags = flags, .err = error, .prov_errno = error};
    work->has_failed = error;
    work->peer->unread_failures += work->has_failed;
    int hops = error || request->verb == SEND || !work->holds_a_place ? 0 : 2;
    hold(queue, &entry, arrival(work->hop, hops), work, error || request->flags & FI_COMPLETION);
}

bool complete_work(Queue *queue, const struct fi_cq_err_entry *entry) {
    Work *work = entry->op_context;
    if (work < pool || work >= pool + MAX_WORK) return false;
    complete(queue, work, entry->err);
    return true;
}

/* Late writes */

static bool keeps_order(uint64_t order) { return !(settings.provider.unordered & order); }

static bool lands_late(const Peer *peer, const Request *request) {
    bool is_promised = request->flags & FI_DELIVERY_COMPLETE && !settings.provider.ignores_delivery_complete;
    return settings.write_delay && request->verb == WRITE && !is_promised && peer->is_reached &&
           !(request->flags & FI_REMOTE_CQ_DATA) && peer->late_count < MAX_LATE_WRITES;
}

static void delay_write(const Work *completed, const Request *request) {
    Peer *peer = completed->peer;
    Work *late = new_work(completed->endpoint, peer, request, completed->len, true);
    late->request.flags = FI_TRANSMIT_COMPLETE;
    late->request.context = NULL;
    late->lands_at = now() + settings.write_delay;
    *(peer->late ? &peer->last_late->next : &peer->late) = late;
    peer->last_late = late;
    peer->late_count++;
    counts.late_writes++;
}

/* Posts the peer's late writes that land by `time`. The real connection keeps them ahead of what follows. */
static ssize_t land_writes(Peer *peer, long time) {
    for (Work *late; (late = peer->late) && late->lands_at <= time;) {
        ssize_t status = post(late);
        if (status == -FI_EAGAIN) return status;
        peer->late = late->next;
        peer->late_count--;
        if (status) complete(late->endpoint->transmit_queue, late, -status);
    }
    return 0;
}

static ssize_t push_writes(Peer *peer) { return land_writes(peer, INT64_MAX); }

bool land_due_writes(Endpoint *endpoint) {
    bool some_are_left = false;
    for (Peer *peer = endpoint->peers; peer; peer = peer->next) {
        if (peer->late) land_writes(peer, now());
        some_are_left |= peer->late != NULL;
    }
    return some_are_left;
}

/* Admission */

static size_t checked_length(const Request *request) {
    const Provider *provider = &settings.provider;
    if (request->iov_count > provider->iov_limit || request->remote_count > provider->iov_limit)
        fail("an operation has %zu local and %zu remote buffers, over the limit of %zu", request->iov_count,
             request->remote_count, provider->iov_limit);
    size_t len = 0;
    for (size_t i = 0; i < request->iov_count; i++) len += request->iov[i].iov_len;
    if (len > MAX_MESSAGE) fail("an operation has %zu bytes, over max_msg_size", len);
    if (request->flags & FI_INJECT && len > provider->inject_size)
        fail("an injection has %zu bytes, over the inject_size of %zu", len, provider->inject_size);
    return len;
}

static bool has_room(const Endpoint *endpoint, const Peer *peer) {
    if (settings.connect_time && now() < peer->connected_at) {
        counts.refused_while_connecting++;
        return false;
    }
    return endpoint->in_flight < settings.provider.depth && peer->in_flight < settings.provider.depth_per_peer;
}

static bool is_turn(long *attempts, long period) { return period && ++*attempts % period == 0; }

static void count(const Endpoint *endpoint, Verb verb, size_t len) {
    note_activity();
    if (verb == SEND && len <= EAGER_SIZE) {
        counts.messages++;
        counts.message_bytes += len;
        return;
    }
    last_rdma_hop = counts.hops;
    counts.rdma++;
    counts.rdma_bytes += len;
    size_t nic = endpoint->domain->index;
    if (nic < LENGTH(counts.rdma_bytes_of_nic)) counts.rdma_bytes_of_nic[nic] += len;
}

ssize_t transmit(Endpoint *endpoint, const Request *request) {
    static long refusable, losable;
    size_t len = checked_length(request);
    Peer *peer = peer_of(endpoint, request->peer);
    bool is_injected = request->flags & FI_INJECT && request->verb != READ;
    if (!has_room(endpoint, peer)) return -FI_EAGAIN;
    if (is_injected && is_turn(&refusable, settings.refuse_every)) {
        counts.refused_injections++;
        return -FI_EAGAIN;
    }
    bool is_late = lands_late(peer, request);
    uint64_t order = request->verb == SEND ? FI_ORDER_SAW : request->verb == READ ? FI_ORDER_RAW : FI_ORDER_WAW;
    if (!is_late && (keeps_order(order) || request->flags & FI_FENCE) && push_writes(peer)) return -FI_EAGAIN;
    if (!is_injected) use_local(endpoint->domain, request->verb, request->iov, request->descriptors, request->iov_count);

    int error = settings.provider.has_connections && peer->unread_failures ? FI_ECANCELED : 0;
    if (!error && is_injected && peer->is_reached && is_turn(&losable, settings.lose_every)) {
        counts.lost_injections++;
        error = FI_EIO;
    }
    Work *work = new_work(endpoint, peer, request, len, is_injected);
    ssize_t status = error || is_late ? 0 : post(work);
    if (status) {
        retire_work(work);
        return status;
    }
    work->holds_a_place = true;
    endpoint->in_flight++;
    peer->in_flight++;
    count(endpoint, request->verb, len);
    if (is_late && !error) delay_write(work, request);
    if (is_late || error) complete(endpoint->transmit_queue, work, error);
    return 0;
}

ssize_t admit_atomic(Endpoint *endpoint, fi_addr_t address) {
    Peer *peer = peer_of(endpoint, address);
    if (!has_room(endpoint, peer)) return -FI_EAGAIN;
    return keeps_order(FI_ORDER_RAW) ? push_writes(peer) : 0;
}

ssize_t count_atomic(ssize_t status) {
    if (status) return status;
    note_activity();
    last_rdma_hop = counts.hops;
    counts.rdma++;
    return 0;
}

/* libfabric has many calls for each verb. This file turns those that transmit into a `Request`, and
 * passes receives and atomics on to the real provider, which needs no descriptors. */
#include "nic.h"

#define ONE(buffer, len) .iov = &(struct iovec){(void *)(buffer), len}, .iov_count = 1
#define AT(address, len, key) .remote = &(struct fi_rma_iov){address, len, key}, .remote_count = 1
#define DESCRIBED(message) \
    .iov = (message)->msg_iov, .descriptors = (message)->desc, .iov_count = (message)->iov_count, \
    .peer = (message)->addr, .data = (message)->data, .context = (message)->context

/* The three kinds of call differ in where their flags come from. */
#define WITH_FLAGS(...) submit(fid, &(Request){__VA_ARGS__}, endpoint_of(fid)->forced_flags | flags)
#define PLAIN(...) submit(fid, &(Request){__VA_ARGS__}, endpoint_of(fid)->forced_flags | endpoint_of(fid)->default_flags)
#define INJECTED(...) submit(fid, &(Request){__VA_ARGS__}, FI_INJECT)

static ssize_t submit(struct fid_ep *fid, Request *request, uint64_t flags) {
    LOCK();
    request->flags |= flags;
    return transmit(endpoint_of(fid), request);
}

static size_t total(const struct iovec *iov, size_t count) {
    size_t len = 0;
    for (size_t i = 0; i < count; i++) len += iov[i].iov_len;
    return len;
}

/* Sends */

static ssize_t msg_send(struct fid_ep *fid, const void *buffer, size_t len, void *desc, fi_addr_t peer, void *context) {
    return PLAIN(SEND, ONE(buffer, len), .descriptors = &desc, .peer = peer, .context = context);
}

static ssize_t msg_sendv(struct fid_ep *fid, const struct iovec *iov, void **desc, size_t count, fi_addr_t peer, void *context) {
    return PLAIN(SEND, .iov = iov, .descriptors = desc, .iov_count = count, .peer = peer, .context = context);
}

static ssize_t msg_sendmsg(struct fid_ep *fid, const struct fi_msg *message, uint64_t flags) {
    return WITH_FLAGS(SEND, DESCRIBED(message));
}

static ssize_t msg_senddata(struct fid_ep *fid, const void *buffer, size_t len, void *desc, uint64_t data, fi_addr_t peer,
                            void *context) {
    return PLAIN(SEND, ONE(buffer, len), .descriptors = &desc, .peer = peer, .data = data, .flags = FI_REMOTE_CQ_DATA,
                 .context = context);
}

static ssize_t msg_inject(struct fid_ep *fid, const void *buffer, size_t len, fi_addr_t peer) {
    return INJECTED(SEND, ONE(buffer, len), .peer = peer);
}

static ssize_t msg_injectdata(struct fid_ep *fid, const void *buffer, size_t len, uint64_t data, fi_addr_t peer) {
    return INJECTED(SEND, ONE(buffer, len), .peer = peer, .data = data, .flags = FI_REMOTE_CQ_DATA);
}

#define TAGGED(value) SEND, .is_tagged = true, .tag = (value)

static ssize_t tagged_send(struct fid_ep *fid, const void *buffer, size_t len, void *desc, fi_addr_t peer, uint64_t tag,
                           void *context) {
    return PLAIN(TAGGED(tag), ONE(buffer, len), .descriptors = &desc, .peer = peer, .context = context);
}

static ssize_t tagged_sendv(struct fid_ep *fid, const struct iovec *iov, void **desc, size_t count, fi_addr_t peer,
                            uint64_t tag, void *context) {
    return PLAIN(TAGGED(tag), .iov = iov, .descriptors = desc, .iov_count = count, .peer = peer, .context = context);
}

static ssize_t tagged_sendmsg(struct fid_ep *fid, const struct fi_msg_tagged *message, uint64_t flags) {
    return WITH_FLAGS(TAGGED(message->tag), DESCRIBED(message));
}

static ssize_t tagged_senddata(struct fid_ep *fid, const void *buffer, size_t len, void *desc, uint64_t data,
                               fi_addr_t peer, uint64_t tag, void *context) {
    return PLAIN(TAGGED(tag), ONE(buffer, len), .descriptors = &desc, .peer = peer, .data = data,
                 .flags = FI_REMOTE_CQ_DATA, .context = context);
}

static ssize_t tagged_inject(struct fid_ep *fid, const void *buffer, size_t len, fi_addr_t peer, uint64_t tag) {
    return INJECTED(TAGGED(tag), ONE(buffer, len), .peer = peer);
}

static ssize_t tagged_injectdata(struct fid_ep *fid, const void *buffer, size_t len, uint64_t data, fi_addr_t peer,
                                 uint64_t tag) {
    return INJECTED(TAGGED(tag), ONE(buffer, len), .peer = peer, .data = data, .flags = FI_REMOTE_CQ_DATA);
}

/* Writes and reads */

static ssize_t rma_read(struct fid_ep *fid, void *buffer, size_t len, void *desc, fi_addr_t peer, uint64_t address,
                        uint64_t key, void *context) {
    return PLAIN(READ, ONE(buffer, len), .descriptors = &desc, .peer = peer, AT(address, len, key), .context = context);
}

static ssize_t rma_readv(struct fid_ep *fid, const struct iovec *iov, void **desc, size_t count, fi_addr_t peer,
                         uint64_t address, uint64_t key, void *context) {
    return PLAIN(READ, .iov = iov, .descriptors = desc, .iov_count = count, .peer = peer,
                 AT(address, total(iov, count), key), .context = context);
}

static ssize_t rma_readmsg(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags) {
    return WITH_FLAGS(READ, DESCRIBED(message), .remote = message->rma_iov, .remote_count = message->rma_iov_count);
}

static ssize_t rma_write(struct fid_ep *fid, const void *buffer, size_t len, void *desc, fi_addr_t peer, uint64_t address,
                         uint64_t key, void *context) {
    return PLAIN(WRITE, ONE(buffer, len), .descriptors = &desc, .peer = peer, AT(address, len, key), .context = context);
}

static ssize_t rma_writev(struct fid_ep *fid, const struct iovec *iov, void **desc, size_t count, fi_addr_t peer,
                          uint64_t address, uint64_t key, void *context) {
    return PLAIN(WRITE, .iov = iov, .descriptors = desc, .iov_count = count, .peer = peer,
                 AT(address, total(iov, count), key), .context = context);
}

static ssize_t rma_writemsg(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags) {
    return WITH_FLAGS(WRITE, DESCRIBED(message), .remote = message->rma_iov, .remote_count = message->rma_iov_count);
}

static ssize_t rma_inject(struct fid_ep *fid, const void *buffer, size_t len, fi_addr_t peer, uint64_t address, uint64_t key) {
    return INJECTED(WRITE, ONE(buffer, len), .peer = peer, AT(address, len, key));
}

static ssize_t rma_writedata(struct fid_ep *fid, const void *buffer, size_t len, void *desc, uint64_t data, fi_addr_t peer,
                             uint64_t address, uint64_t key, void *context) {
    return PLAIN(WRITE, ONE(buffer, len), .descriptors = &desc, .peer = peer, AT(address, len, key), .data = data,
                 .flags = FI_REMOTE_CQ_DATA, .context = context);
}

static ssize_t rma_injectdata(struct fid_ep *fid, const void *buffer, size_t len, uint64_t data, fi_addr_t peer,
                              uint64_t address, uint64_t key) {
    return INJECTED(WRITE, ONE(buffer, len), .peer = peer, AT(address, len, key), .data = data, .flags = FI_REMOTE_CQ_DATA);
}

/* Receives */

static void *no_descriptors[MAX_IOV];

static Endpoint *receiving(struct fid_ep *fid, const struct iovec *iov, void **descriptors, size_t count) {
    Endpoint *endpoint = endpoint_of(fid);
    if (count > settings.provider.iov_limit) fail("a receive has %zu buffers, over the limit of %zu", count, settings.provider.iov_limit);
    use_local(endpoint->domain, RECEIVE, iov, descriptors, count);
    return endpoint;
}

static ssize_t msg_recvv(struct fid_ep *fid, const struct iovec *iov, void **desc, size_t count, fi_addr_t peer, void *context) {
    LOCK();
    return receiving(fid, iov, desc, count)->real_msg->recvv(fid, iov, no_descriptors, count, peer, context);
}

static ssize_t msg_recv(struct fid_ep *fid, void *buffer, size_t len, void *desc, fi_addr_t peer, void *context) {
    return msg_recvv(fid, &(struct iovec){buffer, len}, &desc, 1, peer, context);
}

static ssize_t msg_recvmsg(struct fid_ep *fid, const struct fi_msg *message, uint64_t flags) {
    LOCK();
    struct fi_msg bare = *message;
    bare.desc = no_descriptors;
    return receiving(fid, message->msg_iov, message->desc, message->iov_count)->real_msg->recvmsg(fid, &bare, flags);
}

static ssize_t tagged_recvv(struct fid_ep *fid, const struct iovec *iov, void **desc, size_t count, fi_addr_t peer,
                            uint64_t tag, uint64_t ignore, void *context) {
    LOCK();
    return receiving(fid, iov, desc, count)->real_tagged->recvv(fid, iov, no_descriptors, count, peer, tag, ignore, context);
}

static ssize_t tagged_recv(struct fid_ep *fid, void *buffer, size_t len, void *desc, fi_addr_t peer, uint64_t tag,
                           uint64_t ignore, void *context) {
    return tagged_recvv(fid, &(struct iovec){buffer, len}, &desc, 1, peer, tag, ignore, context);
}

static ssize_t tagged_recvmsg(struct fid_ep *fid, const struct fi_msg_tagged *message, uint64_t flags) {
    LOCK();
    struct fi_msg_tagged bare = *message;
    bare.desc = no_descriptors;
    return receiving(fid, message->msg_iov, message->desc, message->iov_count)->real_tagged->recvmsg(fid, &bare, flags);
}

/* Atomics, whose operands every provider copies */

#define ATOMIC(peer, call, ...) \
    LOCK(); \
    ssize_t status = admit_atomic(endpoint_of(fid), peer); \
    return status ? status : count_atomic(endpoint_of(fid)->real_atomic->call(fid, __VA_ARGS__))
#define BARE(message) \
    &(struct fi_msg_atomic){(message)->msg_iov, no_descriptors, (message)->iov_count, (message)->addr, (message)->rma_iov, \
                            (message)->rma_iov_count, (message)->datatype, (message)->op, (message)->context, (message)->data}
#define TARGET fi_addr_t peer, uint64_t address, uint64_t key, enum fi_datatype type, enum fi_op op
#define IGNORED(name) name __attribute__((unused))

static ssize_t atomic_write(struct fid_ep *fid, const void *buffer, size_t count, IGNORED(void *desc), TARGET, void *context) {
    ATOMIC(peer, write, buffer, count, NULL, peer, address, key, type, op, context);
}

static ssize_t atomic_inject(struct fid_ep *fid, const void *buffer, size_t count, TARGET) {
    ATOMIC(peer, inject, buffer, count, peer, address, key, type, op);
}

static ssize_t atomic_readwrite(struct fid_ep *fid, const void *buffer, size_t count, IGNORED(void *desc), void *result,
                                IGNORED(void *result_desc), TARGET, void *context) {
    ATOMIC(peer, readwrite, buffer, count, NULL, result, NULL, peer, address, key, type, op, context);
}

static ssize_t atomic_compwrite(struct fid_ep *fid, const void *buffer, size_t count, IGNORED(void *desc),
                                const void *compare, IGNORED(void *compare_desc), void *result,
                                IGNORED(void *result_desc), TARGET, void *context) {
    ATOMIC(peer, compwrite, buffer, count, NULL, compare, NULL, result, NULL, peer, address, key, type, op, context);
}

static ssize_t atomic_writemsg(struct fid_ep *fid, const struct fi_msg_atomic *message, uint64_t flags) {
    ATOMIC(message->addr, writemsg, BARE(message), flags);
}

static ssize_t atomic_readwritemsg(struct fid_ep *fid, const struct fi_msg_atomic *message, struct fi_ioc *results,
                                   IGNORED(void **result_desc), size_t result_count, uint64_t flags) {
    ATOMIC(message->addr, readwritemsg, BARE(message), results, no_descriptors, result_count, flags);
}

static ssize_t atomic_compwritemsg(struct fid_ep *fid, const struct fi_msg_atomic *message, const struct fi_ioc *compares,
                                   IGNORED(void **compare_desc), size_t compare_count, struct fi_ioc *results,
                                   IGNORED(void **result_desc), size_t result_count, uint64_t flags) {
    ATOMIC(message->addr, compwritemsg, BARE(message), compares, no_descriptors, compare_count, results, no_descriptors,
           result_count, flags);
}

void imitate_calls(Endpoint *endpoint) {
    static struct fi_ops_msg msg = {sizeof msg, msg_recv, msg_recvv, msg_recvmsg, msg_send, msg_sendv, msg_sendmsg,
                                    msg_inject, msg_senddata, msg_injectdata};
    static struct fi_ops_tagged tagged = {sizeof tagged, tagged_recv, tagged_recvv, tagged_recvmsg, tagged_send,
                                          tagged_sendv, tagged_sendmsg, tagged_inject, tagged_senddata, tagged_injectdata};
    static struct fi_ops_rma rma = {sizeof rma, rma_read, rma_readv, rma_readmsg, rma_write, rma_writev, rma_writemsg,
                                    rma_inject, rma_writedata, rma_injectdata};
    struct fid_ep *fid = endpoint->fid;
    endpoint->real_msg = fid->msg, fid->msg = &msg;
    endpoint->real_tagged = fid->tagged, fid->tagged = &tagged;
    endpoint->real_rma = fid->rma, fid->rma = &rma;
    if (!fid->atomic) return;
    struct fi_ops_atomic *atomic = &endpoint->atomic;
    *atomic = *(endpoint->real_atomic = fid->atomic);
    atomic->write = atomic_write;
    atomic->inject = atomic_inject;
    atomic->readwrite = atomic_readwrite;
    atomic->compwrite = atomic_compwrite;
    atomic->writemsg = atomic_writemsg;
    atomic->readwritemsg = atomic_readwritemsg;
    atomic->compwritemsg = atomic_compwritemsg;
    fid->atomic = atomic;
}

/* An endpoint's life, what it is bound to, and its peers. */
#include "nic.h"

/* The options that libfabric 1.22 added: four sizes of operations, and then four of injections. */
enum { FIRST_MAX_SIZE = 12, FIRST_INJECT_SIZE = 16, SIZE_OPTIONS_END = 20 };

Endpoint *endpoints;

Endpoint *endpoint_of(struct fid_ep *fid) { return container_of(fid->fid.ops, Endpoint, fid_ops); }

Peer *peer_of(Endpoint *endpoint, fi_addr_t address) {
    for (Peer *peer = endpoint->peers; peer; peer = peer->next)
        if (peer->address == address) return peer;
    char name[256];
    size_t len = sizeof name;
    Peer *peer = allocate(sizeof *peer);
    *peer = (Peer){.next = endpoint->peers, .address = address, .connected_at = now() + settings.connect_time};
    if (!fi_av_lookup(endpoint->av, address, name, &len)) peer->port = find_port(name, len);
    return endpoint->peers = peer;
}

/* The `Endpoint` stays, since completions that are still queued refer to it. */
static int close_endpoint(struct fid *fid) {
    LOCK();
    Endpoint *endpoint = endpoint_of((struct fid_ep *)fid), **link = &endpoints;
    while (*link != endpoint) link = &(*link)->next;
    *link = endpoint->next;
    return endpoint->real_fid_ops->close(fid);
}

static int bind_endpoint(struct fid *fid, struct fid *to, uint64_t flags) {
    LOCK();
    Endpoint *endpoint = endpoint_of((struct fid_ep *)fid);
    if (to->fclass == FI_CLASS_AV) endpoint->av = (struct fid_av *)to;
    if (to->fclass == FI_CLASS_CQ) {
        Queue *queue = queue_of(to);
        if (flags & FI_RECV) endpoint->receive_queue = queue;
        if (flags & FI_TRANSMIT) {
            endpoint->transmit_queue = queue;
            endpoint->forced_flags = flags & FI_SELECTIVE_COMPLETION ? 0 : FI_COMPLETION;
        }
        to = real_queue(queue);
    }
    return endpoint->real_fid_ops->bind(fid, to, flags);
}

static int control_endpoint(struct fid *fid, int command, void *argument) {
    LOCK();
    Endpoint *endpoint = endpoint_of((struct fid_ep *)fid);
    int status = endpoint->real_fid_ops->control(fid, command, argument);
    if (status || command != FI_ENABLE) return status;
    char name[256];
    size_t len = sizeof name;
    status = fi_getname(fid, name, &len);
    if (!status) endpoint->port = open_port(name, len);
    return status;
}

static int get_option(struct fid *fid, int level, int option, void *value, size_t *len) {
    if (level != FI_OPT_ENDPOINT || option < FIRST_MAX_SIZE || option >= SIZE_OPTIONS_END)
        return endpoint_of((struct fid_ep *)fid)->real_ops->getopt(fid, level, option, value, len);
    *(size_t *)value = option < FIRST_INJECT_SIZE ? MAX_MESSAGE : settings.provider.inject_size;
    *len = sizeof(size_t);
    return 0;
}

void imitate_endpoint(Domain *domain, const struct fi_info *info, struct fid_ep *fid) {
    Endpoint *endpoint = allocate(sizeof *endpoint);
    *endpoint = (Endpoint){.next = endpoints, .fid = fid, .domain = domain, .default_flags = info->tx_attr->op_flags};
    endpoint->fid_ops = *(endpoint->real_fid_ops = fid->fid.ops);
    endpoint->fid_ops.size = sizeof endpoint->fid_ops;
    endpoint->fid_ops.close = close_endpoint;
    endpoint->fid_ops.bind = bind_endpoint;
    endpoint->fid_ops.control = control_endpoint;
    fid->fid.ops = &endpoint->fid_ops;
    endpoint->ops = *(endpoint->real_ops = fid->ops);
    endpoint->ops.getopt = get_option;
    fid->ops = &endpoint->ops;
    imitate_calls(endpoint);
    endpoints = endpoint;
}

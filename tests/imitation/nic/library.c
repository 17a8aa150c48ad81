/* libfabric's entry points: what is offered, and the fabrics and domains that are opened on it. */
#include "nic.h"
#include <dlfcn.h>

#define REAL(name) ((__typeof__(name) *)real_symbol(#name))

static const char BASE[] = "tcp;ofi_rxm";
/* What the real provider is asked for, whatever the imitated one offers. */
enum { BASE_DEPTH = 2048, BASE_INJECT_SIZE = 64 };

typedef struct {
    struct fi_ops_fabric ops, *real_ops;
} Fabric;

static void *real_symbol(const char *name) {
    static void *library;
    LOCK();
    if (!library) {
        read_settings();
        library = dlopen(settings.library, RTLD_NOW | RTLD_DEEPBIND);
    }
    if (!library) fail("%s", dlerror());
    return dlsym(library, name);
}

/* Whether `word` is in a list whose items end at any of the `separators`. */
static bool is_listed(const char *word, size_t len, const char *list, const char *separators) {
    for (size_t item; *list; list += item + (list[item] != 0)) {
        item = strcspn(list, separators);
        if (item == len && !strncmp(list, word, len)) return true;
    }
    return false;
}

static bool core_is_in(const char *provider, const char *list) {
    return is_listed(provider, strcspn(provider, ";"), list, "; ");
}

static void rename_provider(struct fi_info *info, const char *name) {
    free(info->fabric_attr->prov_name);
    info->fabric_attr->prov_name = strdup(name);
}

static struct fi_info *as_base(const struct fi_info *info) {
    struct fi_info *copy = REAL(fi_dupinfo)(info);
    rename_provider(copy, BASE);
    copy->domain_attr->mr_mode = 0;
    if (copy->tx_attr->size) copy->tx_attr->size = BASE_DEPTH;
    if (copy->tx_attr->inject_size) copy->tx_attr->inject_size = BASE_INJECT_SIZE;
    if (copy->tx_attr->iov_limit) copy->tx_attr->iov_limit = copy->tx_attr->rma_iov_limit = MAX_IOV;
    return copy;
}

static void as_imitated(struct fi_info *offer, const struct fi_info *hints) {
    const Provider *provider = &settings.provider;
    rename_provider(offer, provider->name);
    /* A provider that needs local registrations makes them for a caller that does not offer to. */
    bool registers = !hints || hints->domain_attr->mr_mode & FI_MR_LOCAL;
    offer->domain_attr->mr_mode = provider->mr_mode & ~(registers ? 0 : FI_MR_LOCAL);
    offer->ep_attr->max_msg_size = MAX_MESSAGE;
    offer->tx_attr->size = provider->depth;
    offer->tx_attr->inject_size = provider->inject_size;
    offer->tx_attr->iov_limit = offer->tx_attr->rma_iov_limit = offer->rx_attr->iov_limit = provider->iov_limit;
    offer->tx_attr->msg_order &= ~provider->unordered;
    offer->rx_attr->msg_order &= ~provider->unordered;
}

static bool is_imitated_nic(const char *name) {
    return settings.nics ? is_listed(name, strlen(name), settings.nics, ",") : strcmp(name, "lo");
}

EXPORT int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
                      const struct fi_info *hints, struct fi_info **list) {
    __typeof__(fi_getinfo) *real = REAL(fi_getinfo);
    const char *name = hints ? hints->fabric_attr->prov_name : NULL;
    if (name && core_is_in(name, "tcp net sockets")) return real(version, node, service, flags, hints, list);
    *list = NULL;
    if (name && !core_is_in(name, settings.provider.name)) return -FI_ENODATA;
    if (hints && hints->tx_attr->msg_order & settings.provider.unordered) return -FI_ENODATA;
    struct fi_info *wanted = as_base(hints);
    int status = real(version, node, service, flags, wanted, list);
    REAL(fi_freeinfo)(wanted);
    for (struct fi_info **link = list, *offer; !status && (offer = *link);) {
        if (is_imitated_nic(offer->domain_attr->name)) {
            as_imitated(offer, hints);
            link = &offer->next;
        } else {
            *link = offer->next;
            offer->next = NULL;
            REAL(fi_freeinfo)(offer);
        }
    }
    return status || *list ? status : -FI_ENODATA;
}

static int open_endpoint(struct fid_domain *fid, struct fi_info *info, struct fid_ep **endpoint, void *context) {
    LOCK();
    Domain *domain = container_of(fid->ops, Domain, ops);
    struct fi_info *base = as_base(info);
    int status = domain->real_ops->endpoint(fid, base, endpoint, context);
    REAL(fi_freeinfo)(base);
    if (!status) imitate_endpoint(domain, info, *endpoint);
    return status;
}

static int close_domain(struct fid *fid) {
    LOCK();
    Domain *domain = container_of(fid->ops, Domain, fid_ops);
    empty_cache(domain);
    return domain->real_fid_ops->close(fid);
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out, void *context) {
    static size_t opened;
    LOCK();
    struct fi_info *base = as_base(info);
    int status = ((Fabric *)fabric->ops)->real_ops->domain(fabric, base, out, context);
    REAL(fi_freeinfo)(base);
    if (status) return status;
    struct fid_domain *fid = *out;
    Domain *domain = allocate(sizeof *domain);
    domain->index = opened++;
    domain->mr_mode = info->domain_attr->mr_mode;
    domain->ops = *(domain->real_ops = fid->ops);
    domain->ops.size = sizeof domain->ops;
    domain->ops.endpoint = open_endpoint;
    domain->ops.cq_open = open_queue;
    domain->ops.cntr_open = open_counter;
    fid->ops = &domain->ops;
    domain->fid_ops = *(domain->real_fid_ops = fid->fid.ops);
    domain->fid_ops.size = sizeof domain->fid_ops;
    domain->fid_ops.close = close_domain;
    fid->fid.ops = &domain->fid_ops;
    imitate_registration(domain, fid);
    return 0;
}

static int try_wait(struct fid_fabric *fabric, struct fid **fids, int count) {
    LOCK();
    if (settings.provider.descriptor == DESCRIPTOR_IS_MISSING) return -FI_ENOSYS;
    for (int i = 0; i < count; i++) {
        if (fids[i]->fclass != FI_CLASS_CQ) return -FI_ENOSYS;
        Queue *queue = queue_of(fids[i]);
        if (needs_poll(queue)) return -FI_EAGAIN;
        if (settings.provider.descriptor == DESCRIPTOR_IS_SILENT) continue;
        int status = ((Fabric *)fabric->ops)->real_ops->trywait(fabric, &(struct fid *){real_queue(queue)}, 1);
        if (status) return status;
    }
    return 0;
}

EXPORT int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context) {
    __typeof__(fi_fabric) *real = REAL(fi_fabric);
    bool is_imitated = !strcmp(attr->prov_name, settings.provider.name);
    struct fi_fabric_attr base = *attr;
    if (is_imitated) base.prov_name = (char *)BASE;
    int status = real(&base, out, context);
    if (status) return status;
    if (!is_imitated) {
        count_polls(*out);
        return 0;
    }
    Fabric *fabric = allocate(sizeof *fabric);
    fabric->ops = *(fabric->real_ops = (*out)->ops);
    fabric->ops.size = sizeof fabric->ops;
    fabric->ops.domain = open_domain;
    fabric->ops.trywait = try_wait;
    (*out)->ops = &fabric->ops;
    return 0;
}

EXPORT void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }
EXPORT struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
EXPORT uint32_t fi_version(void) { return REAL(fi_version)(); }
EXPORT const char *fi_strerror(int code) { return REAL(fi_strerror)(code); }
EXPORT char *fi_tostr(const void *data, enum fi_type type) { return REAL(fi_tostr)(data, type); }

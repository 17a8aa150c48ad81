/* The software providers stay what they are, but their polls are counted: each is a system call. */
#include "nic.h"

/* A copy of an object's table of operations, and the original. */
#define TABLE(type) struct { struct type ops, *real; }
#define COPY_TABLE(Table, object) \
    Table *table = allocate(sizeof *table); \
    table->ops = *(table->real = (object)->ops); \
    table->ops.size = sizeof table->ops; \
    (object)->ops = &table->ops

typedef TABLE(fi_ops_fabric) FabricTable;
typedef TABLE(fi_ops_domain) DomainTable;
typedef TABLE(fi_ops_cq) QueueTable;

static void count_poll(void) {
    LOCK();
    counts.other_polls++;
}

static ssize_t read_other_queue(struct fid_cq *cq, void *out, size_t room) {
    count_poll();
    return ((QueueTable *)cq->ops)->real->read(cq, out, room);
}

static int open_other_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context) {
    int status = ((DomainTable *)domain->ops)->real->cq_open(domain, attr, cq, context);
    if (status) return status;
    COPY_TABLE(QueueTable, *cq);
    table->ops.read = read_other_queue;
    LOCK();
    counts.other_queues++;
    return 0;
}

static int open_other_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
    int status = ((FabricTable *)fabric->ops)->real->domain(fabric, info, domain, context);
    if (status) return status;
    COPY_TABLE(DomainTable, *domain);
    table->ops.cq_open = open_other_queue;
    return 0;
}

void count_polls(struct fid_fabric *fabric) {
    COPY_TABLE(FabricTable, fabric);
    table->ops.domain = open_other_domain;
}

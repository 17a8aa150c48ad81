/* Completion queues and counters, which show a completion only when it is due, and their descriptors. */
#include "nic.h"
#include <limits.h>
#include <sys/eventfd.h>
#include <unistd.h>

typedef struct Held {
    struct Held *next;
    struct fi_cq_err_entry entry;
    Moment due;
    Work *work;
    bool is_reported;
} Held;

struct Queue {
    struct fid_cq fid, *real;
    Queue *next;
    size_t entry_size;
    /* One that is never signalled, or -1. */
    int silent_descriptor;
    /* In the order of their arrival. */
    Held *held, **end;
};

typedef struct {
    struct fi_ops_cntr ops, *real_ops;
    uint64_t shown, seen;
    Moment due;
} Counter;

static Queue *queues;

Queue *queue_of(struct fid *fid) { return (Queue *)fid; }
struct fid *real_queue(Queue *queue) { return &queue->real->fid; }

void hold(Queue *queue, const struct fi_cq_err_entry *entry, Moment due, Work *work, bool is_reported) {
    Held *held = allocate(sizeof *held);
    *held = (Held){NULL, *entry, due, work, is_reported};
    *queue->end = held;
    queue->end = &held->next;
}

static void drop(Queue *queue, Held **link) {
    Held *held = *link;
    if (!(*link = held->next)) queue->end = link;
    if (held->work) retire_work(held->work);
    free(held);
}

/* A long message is announced, and then read. What else is no `Work` is an atomic. */
static Moment due_of(const Queue *queue, const struct fi_cq_err_entry *entry) {
    if (entry->err) return arrival(0, 0);
    if (entry->flags & FI_ATOMIC) return arrival(last_rdma_hop, 2);
    long sent = 0;
    for (const Endpoint *endpoint = endpoints; endpoint; endpoint = endpoint->next)
        if (endpoint->receive_queue == queue && endpoint->port && latest_stamp(endpoint->port) > sent)
            sent = latest_stamp(endpoint->port);
    return arrival(sent, entry->len > EAGER_SIZE ? 3 : 1);
}

static void take(Queue *queue, struct fi_cq_err_entry *entry) {
    if (!complete_work(queue, entry)) hold(queue, entry, due_of(queue, entry), NULL, true);
}

/* Drives the real provider, and takes all that it has completed. */
static void collect(Queue *queue) {
    for (Endpoint *endpoint = endpoints; endpoint; endpoint = endpoint->next)
        if (endpoint->transmit_queue == queue) land_due_writes(endpoint);
    struct fi_cq_tagged_entry entries[64];
    ssize_t count;
    do {
        count = fi_cq_read(queue->real, entries, LENGTH(entries));
        for (const struct fi_cq_tagged_entry *e = entries; e - entries < count; e++)
            take(queue, &(struct fi_cq_err_entry){.op_context = e->op_context, .flags = e->flags, .len = e->len,
                                                  .buf = e->buf, .data = e->data, .tag = e->tag});
        /* Later releases have a longer entry. */
        struct fi_cq_err_entry failure[2] = {0};
        if (count == -FI_EAVAIL && fi_cq_readerr(queue->real, failure, 0) == 1) {
            failure->err_data = NULL;
            failure->err_data_size = 0;
            take(queue, failure);
        }
    } while (count > 0 || count == -FI_EAVAIL);
    /* The real provider serves peers inside that read, and the caller has heard of nothing since. */
    struct fi_rma_iov bytes;
    for (Endpoint *endpoint = endpoints; endpoint; endpoint = endpoint->next)
        while (endpoint->port && take_access(endpoint->port, &bytes)) use_remote(endpoint->domain, &bytes);
    for (Held **link = &queue->held; *link;) {
        if (!(*link)->is_reported && has_come((*link)->due)) drop(queue, link);
        else link = &(*link)->next;
    }
}

static long next_hop(long limit) {
    for (const Queue *queue = queues; queue; queue = queue->next)
        for (const Held *held = queue->held; held; held = held->next)
            if (held->due.hop > counts.hops && held->due.hop < limit) limit = held->due.hop;
    return limit;
}

static Held **next_due(Held **link) {
    while (*link && !((*link)->is_reported && has_come((*link)->due))) link = &(*link)->next;
    return link;
}

static ssize_t read_queue(struct fid_cq *fid, void *out, size_t room) {
    LOCK();
    Queue *queue = queue_of(&fid->fid);
    collect(queue);
    size_t given = 0;
    Held **link = next_due(&queue->held);
    for (; *link && !(*link)->entry.err && given < room; link = next_due(link)) {
        /* Every format is the start of an error's entry. */
        memcpy((char *)out + queue->entry_size * given++, &(*link)->entry, queue->entry_size);
        drop(queue, link);
    }
    if (given) note_activity();
    else if (!*link && settings.counts_round_trips) note_empty_poll(next_hop(LONG_MAX));
    return given ? (ssize_t)given : *link && (*link)->entry.err ? -FI_EAVAIL : -FI_EAGAIN;
}

static ssize_t read_failure(struct fid_cq *fid, struct fi_cq_err_entry *out, uint64_t flags __attribute__((unused))) {
    LOCK();
    Queue *queue = queue_of(&fid->fid);
    Held **link = next_due(&queue->held);
    while (*link && !(*link)->entry.err) link = next_due(&(*link)->next);
    if (!*link) return -FI_EAGAIN;
    *out = (*link)->entry;
    drop(queue, link);
    return 1;
}

static const char *describe_failure(struct fid_cq *fid, int code, const void *data, char *text, size_t len) {
    return fi_cq_strerror(queue_of(&fid->fid)->real, code, data, text, len);
}

bool needs_poll(Queue *queue) {
    if (queue->silent_descriptor >= 0) return *next_due(&queue->held);
    bool has_late_writes = false;
    for (Endpoint *endpoint = endpoints; endpoint; endpoint = endpoint->next)
        if (endpoint->transmit_queue == queue) has_late_writes |= land_due_writes(endpoint);
    return has_late_writes || queue->held;
}

static int control_queue(struct fid *fid, int command, void *argument) {
    Queue *queue = queue_of(fid);
    if (command != FI_GETWAIT || queue->silent_descriptor < 0) return fi_control(real_queue(queue), command, argument);
    *(int *)argument = queue->silent_descriptor;
    return 0;
}

static int close_queue(struct fid *fid) {
    LOCK();
    Queue *queue = queue_of(fid), **link = &queues;
    int status = fi_close(real_queue(queue));
    if (status) return status;
    while (*link != queue) link = &(*link)->next;
    *link = queue->next;
    while (queue->held) drop(queue, &queue->held);
    if (queue->silent_descriptor >= 0) close(queue->silent_descriptor);
    free(queue);
    return 0;
}

int open_queue(struct fid_domain *fid, struct fi_cq_attr *attr, struct fid_cq **cq, void *context) {
    static struct fi_ops fid_ops = {.size = sizeof fid_ops, .close = close_queue, .control = control_queue};
    static struct fi_ops_cq ops = {.size = sizeof ops, .read = read_queue, .readerr = read_failure, .strerror = describe_failure};
    LOCK();
    bool wants_descriptor = attr->wait_obj != FI_WAIT_NONE;
    if (wants_descriptor && settings.provider.descriptor == DESCRIPTOR_IS_MISSING) return -FI_ENOSYS;
    bool is_silent = wants_descriptor && settings.provider.descriptor == DESCRIPTOR_IS_SILENT;
    struct fi_cq_attr widest = *attr;
    widest.format = FI_CQ_FORMAT_TAGGED;
    if (is_silent) widest.wait_obj = FI_WAIT_NONE;
    struct fid_cq *real;
    int status = container_of(fid->ops, Domain, ops)->real_ops->cq_open(fid, &widest, &real, context);
    if (status) return status;
    Queue *queue = allocate(sizeof *queue);
    *queue = (Queue){.fid = {{FI_CLASS_CQ, context, &fid_ops}, &ops}, .real = real, .next = queues, .end = &queue->held};
    queue->silent_descriptor = is_silent ? eventfd(0, EFD_CLOEXEC) : -1;
    queue->entry_size = attr->format == FI_CQ_FORMAT_TAGGED ? sizeof(struct fi_cq_tagged_entry)
                        : attr->format == FI_CQ_FORMAT_DATA ? sizeof(struct fi_cq_data_entry)
                        : attr->format == FI_CQ_FORMAT_MSG  ? sizeof(struct fi_cq_msg_entry)
                                                            : sizeof(struct fi_cq_entry);
    queues = queue;
    *cq = &queue->fid;
    return 0;
}

/* A counter does not say which operation has ended, so a new value is due with the latest one. */
static uint64_t read_counter(struct fid_cntr *fid) {
    LOCK();
    Counter *counter = container_of(fid->ops, Counter, ops);
    for (Queue *queue = queues; queue; queue = queue->next) collect(queue);
    uint64_t value = counter->real_ops->read(fid);
    if (value != counter->seen) counter->due = arrival(last_rdma_hop, 2);
    counter->seen = value;
    if (has_come(counter->due)) counter->shown = value;
    else note_empty_poll(next_hop(counter->due.hop));
    return counter->shown;
}

static int wait_for_counter(struct fid_cntr *fid, uint64_t threshold, int milliseconds) {
    for (long end = now() + 1000L * milliseconds; read_counter(fid) < threshold;)
        if (milliseconds >= 0 && now() >= end) return -FI_ETIMEDOUT;
    return 0;
}

int open_counter(struct fid_domain *fid, struct fi_cntr_attr *attr, struct fid_cntr **out, void *context) {
    int status = container_of(fid->ops, Domain, ops)->real_ops->cntr_open(fid, attr, out, context);
    if (status) return status;
    Counter *counter = allocate(sizeof *counter);
    counter->ops = *(counter->real_ops = (*out)->ops);
    counter->ops.read = read_counter;
    counter->ops.wait = wait_for_counter;
    (*out)->ops = &counter->ops;
    return 0;
}

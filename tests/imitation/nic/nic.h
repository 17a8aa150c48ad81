/* A libfabric.so.1 that presents the real `tcp;ofi_rxm` as an RDMA NIC. See docs/imitation.md.
 *
 * One lock guards all state. Every entry point takes it, and every function below expects it. */
#pragma once
#define _GNU_SOURCE
#include "counts.h"
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define LENGTH(array) (sizeof(array) / sizeof *(array))
/* Holds the lock to the end of the block. */
#define LOCK() __attribute__((cleanup(unlock), unused)) int locked = lock()

enum {
    /* A write or send of this size travels in its work request, so the NIC does not read its buffer. */
    INLINE_SIZE = 192,
    /* A longer send is read by its receiver. */
    EAGER_SIZE = 16384,
    MAX_IOV = 4,
    MAX_MESSAGE = 1 << 30,
};

/* settings.c */

typedef struct {
    const char *name;
    int mr_mode;
    enum { DESCRIPTOR_WORKS, DESCRIPTOR_IS_SILENT, DESCRIPTOR_IS_MISSING } descriptor;
    size_t inject_size, iov_limit, depth, depth_per_peer;
    /* The `FI_ORDER_` bits that it cannot promise. */
    uint64_t unordered;
    bool ignores_delivery_complete;
    /* A failed operation takes all later ones to that peer with it, as on a reliable connection. */
    bool has_connections;
    /* It pins the buffers of messages even if they are registered. */
    bool pins_messages;
    /* It copies short messages through buffers of its own. */
    bool copies_messages;
} Provider;

typedef struct {
    Provider provider;
    const char *library, *wire, *nics;
    /* In microseconds. */
    long latency, connect_time, write_delay;
    /* One injection in so many, or none if 0. */
    long refuse_every, lose_every;
    bool counts_round_trips;
} Settings;

extern Settings settings;
extern Counts counts;

void read_settings(void);
int lock(void);
void unlock(int *unused);
void *allocate(size_t len);
__attribute__((noreturn, format(printf, 1, 2))) void fail(const char *format, ...);

/* clock.c */

/* A moment in both real and virtual time. */
typedef struct {
    long microseconds, hop;
} Moment;

long now(void);
/* When something arrives that left at the virtual time `hop`, and crosses the network `hops` times. */
Moment arrival(long hop, int hops);
bool has_come(Moment moment);
void note_activity(void);
/* Notes a poll that found nothing, and lets virtual time pass up to `next_hop` if the process waits. */
void note_empty_poll(long next_hop);

/* pages.c */

typedef struct Pin Pin;

/* Returns NULL if the memory is not mapped with these rights. */
Pin *pin_pages(const void *start, size_t len, bool writable);
Pin *share_pin(Pin *pin);
void release_pin(Pin *pin);
bool pin_covers(const Pin *pin, const void *start, size_t len);
/* Whether these addresses, which the pin covers, still lead to the pages that it holds. */
bool pin_is_current(const Pin *pin, const void *start, size_t len);

/* regions.c */

typedef struct {
    struct fi_ops_domain ops, *real_ops;
    struct fi_ops_mr mr_ops, *real_mr_ops;
    struct fi_ops fid_ops, *real_fid_ops;
    size_t index;
    int mr_mode;
    struct Region *regions;
    /* The provider's own registration cache. */
    Pin *cache[1024];
    size_t cached;
} Domain;

typedef enum { SEND, RECEIVE, WRITE, READ } Verb;

void imitate_registration(Domain *domain, struct fid_domain *fid);
void empty_cache(Domain *domain);
void use_local(Domain *domain, Verb verb, const struct iovec *iov, void **descriptors, size_t count);
void use_remote(Domain *domain, const struct fi_rma_iov *bytes);

/* wire.c */

typedef struct Port Port;

Port *open_port(const void *name, size_t len);
Port *find_port(const void *name, size_t len);
void stamp_message(Port *to);
long latest_stamp(const Port *port);
/* Returns false if the port's owner has too many to check. */
bool announce_access(Port *to, const struct fi_rma_iov *bytes, size_t count);
bool take_access(Port *port, struct fi_rma_iov *bytes);

/* endpoint.c */

typedef struct Queue Queue;
typedef struct Work Work;

typedef struct Peer {
    struct Peer *next;
    fi_addr_t address;
    Port *port;
    long connected_at;
    /* Whether the real provider has taken work for it. */
    bool is_reached;
    /* Failures that the caller has not read yet. */
    size_t unread_failures;
    size_t in_flight;
    /* Writes that have completed but not left, oldest first. */
    Work *late, *last_late;
    size_t late_count;
} Peer;

typedef struct Endpoint {
    struct Endpoint *next;
    struct fid_ep *fid;
    struct fi_ops fid_ops, *real_fid_ops;
    struct fi_ops_ep ops, *real_ops;
    struct fi_ops_msg *real_msg;
    struct fi_ops_tagged *real_tagged;
    struct fi_ops_rma *real_rma;
    struct fi_ops_atomic atomic, *real_atomic;
    Domain *domain;
    struct fid_av *av;
    Queue *transmit_queue, *receive_queue;
    /* The flags of the calls that take none, and those that every call has. */
    uint64_t default_flags, forced_flags;
    Port *port;
    Peer *peers;
    size_t in_flight;
} Endpoint;

/* The open ones. */
extern Endpoint *endpoints;

void imitate_endpoint(Domain *domain, const struct fi_info *info, struct fid_ep *fid);
Endpoint *endpoint_of(struct fid_ep *fid);
Peer *peer_of(Endpoint *endpoint, fi_addr_t address);

/* calls.c */

void imitate_calls(Endpoint *endpoint);

/* transmit.c */

/* A send, write or read, whichever call it came by. */
typedef struct {
    Verb verb;
    bool is_tagged;
    const struct iovec *iov;
    void **descriptors;
    size_t iov_count;
    fi_addr_t peer;
    const struct fi_rma_iov *remote;
    size_t remote_count;
    uint64_t tag, data, flags;
    void *context;
} Request;

/* The virtual time at which the last write, read or atomic left. */
extern long last_rdma_hop;

ssize_t transmit(Endpoint *endpoint, const Request *request);
/* What comes before and after the real provider is given an atomic. */
ssize_t admit_atomic(Endpoint *endpoint, fi_addr_t address);
ssize_t count_atomic(ssize_t status);
/* Lets the late writes go whose time has come. Returns whether any are left. */
bool land_due_writes(Endpoint *endpoint);
/* Takes the real provider's completion, if it is that of a `Work`. */
bool complete_work(Queue *queue, const struct fi_cq_err_entry *entry);
/* Frees the work's place in the endpoint's queue. */
void retire_work(Work *work);

/* queue.c */

int open_queue(struct fid_domain *fid, struct fi_cq_attr *attr, struct fid_cq **cq, void *context);
int open_counter(struct fid_domain *fid, struct fi_cntr_attr *attr, struct fid_cntr **counter, void *context);
Queue *queue_of(struct fid *fid);
struct fid *real_queue(Queue *queue);
/* Keeps a completion until `due`. It then retires `work`, if any, and is shown if `is_reported`. */
void hold(Queue *queue, const struct fi_cq_err_entry *entry, Moment due, Work *work, bool is_reported);
/* Whether the queue needs another poll that no descriptor will ask for. */
bool needs_poll(Queue *queue);

/* other.c */

void count_polls(struct fid_fabric *fabric);

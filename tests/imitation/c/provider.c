/* provider CASE [WAY]    Uses the imitation directly, as a careless library would. One process has three endpoints. */
#define _GNU_SOURCE
#include "../nic/counts.h"
#include <poll.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <string.h>
#include <sys/wait.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
#include "changes.h"

enum { ORIGIN, OTHER_RAIL, TARGET, ENDPOINTS };

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_cq *queue;
static struct fid_ep *endpoints[ENDPOINTS];
static fi_addr_t peer;
static char *source, *target;
static struct fid_mr *source_region, *target_region;

static void open_domain(void) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_RMA;
    hints->addr_format = FI_SOCKADDR_IN;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    CHECK(!fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
}

static int open_queue(enum fi_wait_obj wait) {
    return fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = wait}, &queue, NULL);
}

static void open_endpoints(void) {
    struct fid_av *addresses;
    CHECK(!fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &addresses, NULL));
    for (int i = 0; i < ENDPOINTS; i++) {
        CHECK(!fi_endpoint(domain, info, &endpoints[i], NULL) && !fi_ep_bind(endpoints[i], &addresses->fid, 0));
        CHECK(!fi_ep_bind(endpoints[i], &queue->fid, FI_SEND | FI_RECV) && !fi_enable(endpoints[i]));
    }
    char name[64];
    size_t len = sizeof name;
    CHECK(!fi_getname(&endpoints[TARGET]->fid, name, &len) && fi_av_insert(addresses, name, 1, &peer, 0, NULL) == 1);
}

static struct fid_mr *registered(void *memory, uint64_t key) {
    struct fid_mr *region;
    CHECK(!fi_mr_reg(domain, memory, LEN, FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE, 0, key, 0, &region, NULL));
    return region;
}

/* Returns 1, or `-FI_EAVAIL`. */
static ssize_t next_completion(void) {
    ssize_t status;
    while ((status = fi_cq_read(queue, &(struct fi_cq_entry){0}, 1)) == -FI_EAGAIN) {}
    return status;
}

static uint64_t remote_address(void) { return info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)target : 0; }

static ssize_t post_write(int from, size_t len) {
    struct fi_msg_rma message = {&(struct iovec){source, len}, &source_region->mem_desc, 1, peer,
                                 &(struct fi_rma_iov){remote_address(), len, target_region->key}, 1, NULL, 0};
    return fi_writemsg(endpoints[from], &message, FI_COMPLETION | FI_DELIVERY_COMPLETE);
}

static ssize_t post_read(int from, size_t len) {
    return fi_read(endpoints[from], source + LEN - len, len, source_region->mem_desc, peer, remote_address() + LEN - len,
                   target_region->key, NULL);
}

static ssize_t inject(size_t len) { return fi_inject_write(endpoints[ORIGIN], source, len, peer, remote_address(), target_region->key); }

static void finish(ssize_t post(int, size_t), int from, size_t len) {
    ssize_t status;
    while ((status = post(from, len)) == -FI_EAGAIN) fi_cq_read(queue, NULL, 0);
    CHECK(!status && next_completion() == 1);
}

static const struct {
    const char *name;
    void *(*obtain)(void), *(*change)(void *memory);
} WAYS[] = {
    {"munmap", private_memory, by_munmap},      {"mmap", private_memory, by_mmap},
    {"mremap", private_memory, by_mremap_away}, {"dontneed", private_memory, by_madv_dontneed},
    {"free", private_memory, by_madv_free},     {"remove", shared_memory, by_madv_remove},
    {"brk", memory_below_the_break, by_brk},    {"syscall", private_memory, by_syscall},
}, *way = WAYS;

static void stale(char *memory) {
    finish(post_write, ORIGIN, LEN);
    memset(way->change(memory), 1, LEN);
    finish(post_write, ORIGIN, LEN);
}

static void stale_source(void) { stale(source); }
static void stale_target(void) { stale(target); }
static void long_injection(void) { inject(info->tx_attr->inject_size + 1); }
static void no_descriptor(void) { fi_write(endpoints[ORIGIN], source, 8, NULL, peer, remote_address(), target_region->key, NULL); }

static void forked(void) {
    pid_t child = fork();
    if (!child) pause();
    memset(source, 7, LEN);
    CHECK(!kill(child, SIGKILL) && wait(NULL) == child);
    finish(post_write, ORIGIN, LEN);
    CHECK(!memcmp(source, target, LEN));
}

static void late(void) {
    *source = 7;
    finish(post_write, ORIGIN, 1);
    finish(post_read, OTHER_RAIL, 1);
    CHECK(*target == 0);
    finish(post_read, ORIGIN, 1);
    CHECK(*target == 7);

    *source = 8;
    finish(post_write, ORIGIN, 1);
    CHECK(*target == 7 && !fi_recv(endpoints[TARGET], NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
    CHECK(!fi_inject(endpoints[ORIGIN], source, 0, peer) && next_completion() == 1);
    CHECK(*target == 8 && counts_now().late_writes == 2);
}

/* Three queues full take three round trips, however long the process pauses between its operations. */
static void depth(void) {
    long start = counts_now().hops;
    for (int batch = 0; batch < 3; batch++) {
        for (int i = 0; i < 8; i++) {
            CHECK(!post_write(ORIGIN, 8));
            usleep(1000);
            CHECK(fi_cq_read(queue, &(struct fi_cq_entry){0}, 1) == -FI_EAGAIN);
        }
        CHECK(post_write(ORIGIN, 8) == -FI_EAGAIN);
        for (int i = 0; i < 8; i++) CHECK(next_completion() == 1);
    }
    CHECK(counts_now().hops - start == 6);
}

static void lost(void) {
    *source = 7;
    CHECK(!inject(1) && !post_write(ORIGIN, 1));
    for (int i = 0; i < 2; i++) {
        struct fi_cq_err_entry failure = {0};
        CHECK(next_completion() == -FI_EAVAIL && fi_cq_readerr(queue, &failure, 0) == 1);
        CHECK(failure.err == (i ? FI_ECANCELED : FI_EIO));
    }
    finish(post_read, ORIGIN, 1);
    CHECK(*target == 0);
}

static void silent(void) {
    struct pollfd descriptor = {.events = POLLIN};
    CHECK(!fi_control(&queue->fid, FI_GETWAIT, &descriptor.fd) && !post_read(ORIGIN, 8));
    CHECK(!fi_trywait(fabric, &(struct fid *){&queue->fid}, 1) && poll(&descriptor, 1, 50) == 0);
    CHECK(next_completion() == 1);
}

static void missing(void) { CHECK(open_queue(FI_WAIT_FD) == -FI_ENOSYS); }

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*run)(void);
    } CASES[] = {
        {"stale-source", stale_source}, {"stale-target", stale_target}, {"long-injection", long_injection},
        {"no-descriptor", no_descriptor}, {"fork", forked}, {"late", late}, {"depth", depth}, {"lost", lost},
        {"silent", silent}, {"missing", missing},
    }, *chosen = CASES;
    alarm(60);
    while (strcmp(chosen->name, argv[1])) CHECK(++chosen < CASES + sizeof CASES / sizeof *CASES);
    while (argc > 2 && strcmp(way->name, argv[2])) CHECK(++way < WAYS + sizeof WAYS / sizeof *WAYS);
    open_domain();
    CHECK(!open_queue(chosen->run == silent ? FI_WAIT_FD : FI_WAIT_NONE));
    open_endpoints();
    source_region = registered(source = way->obtain(), 1);
    target_region = registered(target = private_memory(), 2);
    finish(post_read, ORIGIN, 1), finish(post_read, OTHER_RAIL, 1);
    chosen->run();
    _exit(0);
}

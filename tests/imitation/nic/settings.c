/* The providers, the options that ../run passes in the environment, and what all files share. */
#include "nic.h"
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

enum { BY_ADDRESS = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY };
#define AFTER_WRITE (FI_ORDER_RAW | FI_ORDER_RMA_RAW | FI_ORDER_SAW)

static const Provider PROVIDERS[] = {
    {.name = "verbs;ofi_rxm", .mr_mode = BY_ADDRESS, .inject_size = EAGER_SIZE, .iov_limit = 4, .depth = 2048,
     .depth_per_peer = 128, .ignores_delivery_complete = true, .has_connections = true, .copies_messages = true},
    {.name = "cxi", .mr_mode = FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT, .inject_size = INLINE_SIZE,
     .iov_limit = 1, .depth = 1024, .depth_per_peer = 1024, .unordered = AFTER_WRITE, .pins_messages = true},
    {.name = "psm3", .descriptor = DESCRIPTOR_IS_SILENT, .inject_size = 64, .iov_limit = 4, .depth = 2048,
     .depth_per_peer = 2048, .unordered = FI_ORDER_SAW, .copies_messages = true},
    {.name = "efa", .mr_mode = BY_ADDRESS, .descriptor = DESCRIPTOR_IS_MISSING, .inject_size = 4096, .iov_limit = 4,
     .depth = 2048, .depth_per_peer = 2048, .unordered = AFTER_WRITE | FI_ORDER_WAW | FI_ORDER_RMA_WAW,
     .copies_messages = true},
};

Settings settings;
Counts counts;
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

int lock(void) { return pthread_mutex_lock(&mutex); }
void unlock(int *unused __attribute__((unused))) { pthread_mutex_unlock(&mutex); }

void fail(const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "imitation: %s\n", text);
    abort();
}

void *allocate(size_t len) {
    void *memory = calloc(1, len ? len : 1);
    if (!memory) fail("there is no room for %zu bytes", len);
    return memory;
}

EXPORT Counts imitation_counts(void) {
    LOCK();
    return counts;
}

static void report(void) {
    fprintf(stderr,
            "imitation: %ld pins (%ld bytes), %ld RDMA (%ld bytes), %ld messages (%ld bytes), %ld other polls, "
            "%ld late writes, %ld injections refused and %ld lost\n",
            counts.pins, counts.pinned_bytes, counts.rdma, counts.rdma_bytes, counts.messages, counts.message_bytes,
            counts.other_polls, counts.late_writes, counts.refused_injections, counts.lost_injections);
}

static const char *required(const char *name) {
    const char *value = getenv(name);
    if (!value) fail("%s is not set; start the command with tests/imitation/run", name);
    return strdup(value);
}

static long number(const char *name, long otherwise) {
    const char *text = getenv(name);
    if (!text) return otherwise;
    char *end;
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < 0) fail("%s is \"%s\", which is not a count", name, text);
    return value;
}

static Provider provider_named(const char *name) {
    for (size_t i = 0; i < LENGTH(PROVIDERS); i++) {
        size_t len = strcspn(PROVIDERS[i].name, ";");
        if (strlen(name) == len && !strncmp(name, PROVIDERS[i].name, len)) return PROVIDERS[i];
    }
    fail("there is no provider \"%s\"; choose verbs, cxi, psm3 or efa", name);
}

void read_settings(void) {
    settings = (Settings){
        .provider = provider_named(required("IMITATION_PROVIDER")),
        .library = required("IMITATION_LIBRARY"),
        .wire = required("IMITATION_WIRE"),
        .nics = getenv("IMITATION_NICS"),
        .latency = number("IMITATION_LATENCY", 0),
        .connect_time = number("IMITATION_CONNECT_TIME", 0),
        .write_delay = number("IMITATION_WRITE_DELAY", 0),
        .refuse_every = number("IMITATION_REFUSE_EVERY", 0),
        .lose_every = number("IMITATION_LOSE_EVERY", 0),
        .counts_round_trips = number("IMITATION_ROUND_TRIPS", 0),
    };
    Provider *provider = &settings.provider;
    provider->inject_size = number("IMITATION_INJECT_SIZE", provider->inject_size);
    if (provider->has_connections)
        provider->depth_per_peer = number("FI_OFI_RXM_MSG_TX_SIZE", provider->depth_per_peer);
    provider->depth_per_peer = number("IMITATION_DEPTH", provider->depth_per_peer);
    if (number("IMITATION_REPORT", 0)) atexit(report);
}

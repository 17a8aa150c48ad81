/* What a process has asked of the imitated NICs. */
#pragma once
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    /* Registrations that the provider's cache could not serve, those that it makes by itself included. */
    long pins, pinned_bytes;
    /* Writes, reads and atomics, and the sends that a provider turns into a read. */
    long rdma, rdma_bytes;
    long messages, message_bytes;
    /* The virtual time, in crossings of the network. A round trip takes two. */
    long hops;
    /* The queues of providers that are not imitated, such as tcp, and their polls. */
    long other_queues, other_polls;
    /* The faults that have happened. */
    long late_writes, refused_injections, lost_injections, refused_while_connecting;
    /* `rdma_bytes` for each of the first domains that the process opened. */
    long rdma_bytes_of_nic[4];
} Counts;

/* For the programs that run under the imitation, which define _GNU_SOURCE. */
static inline Counts counts_now(void) {
    Counts (*read_counts)(void) = (Counts (*)(void))dlsym(RTLD_DEFAULT, "imitation_counts");
    if (read_counts) return read_counts();
    fputs("start this program with tests/imitation/run\n", stderr);
    exit(2);
}

/* Real time, for latency, and virtual time, for counting round trips.
 *
 * Virtual time is a Lamport clock that counts crossings of the network. A completion from the future is
 * held back until the process shows that it waits, and the clock then jumps to it. So operations that do
 * not depend on each other overlap, however slowly the process issues them. A stall can add hops to a count,
 * but nothing can remove one that the operation needs. */
#include "nic.h"
#include <limits.h>
#include <time.h>
#include <unistd.h>

/* The main thread waits if it polls so often in vain. Another thread may poll while the main one is still
 * issuing work, so it must also have been quiet for so many microseconds. On a busy host, a debug build takes
 * a few thousand to gather a burst, and the NIC sees nothing meanwhile. */
enum { WAITING_POLLS = 16, QUIET_TIME = 20000 };

static long empty_polls, last_activity;

long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

Moment arrival(long hop, int hops) {
    return (Moment){now() + hops * settings.latency, settings.counts_round_trips ? hop + hops : 0};
}

bool has_come(Moment moment) {
    return moment.hop <= counts.hops && (!settings.latency || moment.microseconds <= now());
}

void note_activity(void) {
    if (!settings.counts_round_trips) return;
    empty_polls = 0;
    last_activity = now();
}

void note_empty_poll(long next_hop) {
    if (next_hop == LONG_MAX || next_hop <= counts.hops) return;
    bool waits = gettid() == getpid() ? ++empty_polls >= WAITING_POLLS : now() - last_activity >= QUIET_TIME;
    if (!waits) return;
    counts.hops = next_hop;
    note_activity();
}

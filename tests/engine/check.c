/* Breaks the platform under a rank in the way that $FAULT names, for the tests of `farside check`. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { HALF = 512 << 10 };

static int is(const char *fault) { return !strcmp(getenv("FAULT"), fault); }

/* The pages that the check has last thrown away, and what they held. */
static char *dropped, old[HALF];

int madvise(void *start, size_t length, int advice) {
    if (advice == MADV_DONTNEED && length == HALF) {
        if (is("crash")) raise(SIGBUS), raise(SIGBUS); /* Rust's handler survives the first. */
        if (is("hang")) for (;;) pause();
        if (is("stale")) dropped = start, memcpy(old, start, HALF);
    }
    return syscall(SYS_madvise, start, length, advice);
}

/* As a NIC with a stale registration, it sends what the old pages held. */
ssize_t sendmsg(int socket, const struct msghdr *message, int flags) {
    for (size_t at = 0; at < message->msg_iovlen; at++) {
        struct iovec piece = message->msg_iov[at];
        if (dropped && (size_t)dropped - (size_t)piece.iov_base < piece.iov_len)
            memcpy(dropped, old, 8), dropped = NULL;
        if (is("corrupt") && piece.iov_len > 200000) ((char *)piece.iov_base)[100000] ^= 1;
    }
    return syscall(SYS_sendmsg, socket, message, flags);
}

ssize_t process_vm_readv(pid_t pid, const struct iovec *local, unsigned long locals,
                         const struct iovec *remote, unsigned long remotes, unsigned long flags) {
    ssize_t read = syscall(SYS_process_vm_readv, pid, local, locals, remote, remotes, flags);
    if (is("corrupt") && read > 0) *(char *)local->iov_base ^= 1;
    return read;
}

/* The progress thread names itself as it starts. */
int pthread_setname_np(pthread_t thread, const char *name) {
    int (*next)(pthread_t, const char *) = dlsym(RTLD_NEXT, "pthread_setname_np");
    if (is("unserved") && !strcmp(name, "farside")) sleep(13);
    return next(thread, name);
}

/* The kernel does not report madvise. On an RDMA NIC, registrations then really go stale. */
int ioctl(int descriptor, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    struct uffdio_api *argument = va_arg(rest, void *);
    va_end(rest);
    if (request == UFFDIO_API && is("unreported")) argument->features &= ~UFFD_FEATURE_EVENT_REMOVE;
    return syscall(SYS_ioctl, descriptor, request, argument);
}

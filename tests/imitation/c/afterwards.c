/* Once a job has ended, nothing of Farside's watches memory: no thread, and no descriptor in a child. */
#include "common.h"
#include <dirent.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static int threads_that_watch(void) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) {
        char path[300], name[32] = "";
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
        FILE *file = fopen(path, "r");
        if (!file) continue;
        count += fgets(name, sizeof name, file) && !strcmp(name, "farside-pages\n");
        fclose(file);
    }
    closedir(tasks);
    return count;
}

int main(void) {
    begin();
    long *buffer = mmap(NULL, 2 * MIB * sizeof(long), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MPI_Sendrecv(buffer, MIB, MPI_LONG, next, 0, buffer + MIB, MIB, MPI_LONG, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(threads_that_watch() == 1);

    int lifeline[2];
    CHECK(pipe(lifeline) == 0);
    pid_t child = fork();
    if (child == 0) close(lifeline[1]), _exit(read(lifeline[0], &(char){0}, 1));
    int status = end();

    /* A report that nobody reads would hold this up for ever. */
    munmap(buffer, 2 * MIB * sizeof(long));
    close(lifeline[1]);
    waitpid(child, NULL, 0);
    /* A thread that has been joined may be listed for a moment longer. */
    while (threads_that_watch() > 0) usleep(1000);
    return status;
}

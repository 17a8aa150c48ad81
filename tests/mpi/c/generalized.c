/* Generalized requests: which callback runs when, on which call, and what becomes of its result. */
#include <pthread.h>
#include <unistd.h>

#include "check.h"

typedef struct {
    MPI_Request copy;
    /* A letter for each callback so far: query, free, and cancel before (c) or after (C) completion. */
    char calls[8];
    int query_code, free_code;
} Task;

/* Each callback makes and frees a request of its own. */
static void note(Task *task, const char *call) {
    MPI_Request inner;
    MPI_Irecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, MPI_COMM_SELF, &inner);
    CHECK(MPI_Waitall(1, &inner, MPI_STATUSES_IGNORE) == MPI_SUCCESS);
    strcat(task->calls, call);
}

static int query(void *state, MPI_Status *status) {
    Task *task = state;
    note(task, "q");
    status->MPI_SOURCE = 3, status->MPI_TAG = 4;
    MPI_Status_set_elements(status, MPI_INT, 5);
    MPI_Status_set_cancelled(status, task->calls[0] == 'c');
    return task->query_code;
}

static int release(void *task) {
    note(task, "f");
    return ((Task *)task)->free_code;
}

static int cancel(void *task, int complete) {
    note(task, complete ? "C" : "c");
    return MPI_SUCCESS;
}

static MPI_Request start(Task *task) {
    MPI_Grequest_start(query, release, cancel, task, &task->copy);
    return task->copy;
}

static void callbacks_follow_the_calls(void) {
    Task task = {0};
    MPI_Request request = start(&task);
    MPI_Status status = {.MPI_ERROR = 77};
    int flag, count;
    MPI_Test(&request, &flag, &status);
    CHECK(!flag);
    MPI_Cancel(&request);
    MPI_Grequest_complete(request);
    REFUSED(MPI_ERR_REQUEST, "already complete", MPI_Grequest_complete(request));
    MPI_Cancel(&request);
    MPI_Request_get_status(request, &flag, MPI_STATUS_IGNORE);
    CHECK(flag && !strcmp(task.calls, "cCq"));
    MPI_Wait(&request, &status);
    MPI_Get_count(&status, MPI_INT, &count);
    MPI_Test_cancelled(&status, &flag);
    CHECK(request == MPI_REQUEST_NULL && !strcmp(task.calls, "cCqqf"));
    CHECK(status.MPI_SOURCE == 3 && status.MPI_TAG == 4 && status.MPI_ERROR == 77 && count == 5 && flag);
}

static void the_later_of_free_and_complete_disposes(void) {
    for (int frees_first = 0; frees_first < 2; frees_first++) {
        Task task = {0};
        MPI_Request request = start(&task);
        frees_first ? MPI_Request_free(&request) : MPI_Grequest_complete(task.copy);
        CHECK(!task.calls[0]);
        frees_first ? MPI_Grequest_complete(task.copy) : MPI_Request_free(&request);
        CHECK(request == MPI_REQUEST_NULL && !strcmp(task.calls, "f"));
        REFUSED(MPI_ERR_REQUEST, "freed", MPI_Grequest_complete(task.copy));
    }
}

static void a_callbacks_error_is_the_requests(void) {
    Task tasks[] = {{.query_code = MPI_ERR_IO}, {.query_code = 0}, {.free_code = MPI_ERR_QUOTA}};
    MPI_Request requests[3];
    MPI_Status statuses[3];
    for (int i = 0; i < 3; i++) MPI_Grequest_complete(requests[i] = start(&tasks[i]));
    CHECK(MPI_Waitall(3, requests, statuses) == MPI_ERR_IN_STATUS && statuses[1].MPI_ERROR == MPI_SUCCESS);
    REFUSED(MPI_ERR_IO, "query function", statuses[0].MPI_ERROR);
    REFUSED(MPI_ERR_QUOTA, "free function", statuses[2].MPI_ERROR);
    for (int i = 0; i < 3; i++) CHECK(!strcmp(tasks[i].calls, "qf"));
    MPI_Irecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, MPI_COMM_SELF, requests);
    REFUSED(MPI_ERR_REQUEST, "not a generalized", MPI_Grequest_complete(requests[0]));
    MPI_Request_free(requests);
}

static void *complete_later(void *task) {
    usleep(rand() % 20000);
    MPI_Grequest_complete(((Task *)task)->copy);
    return NULL;
}

static void another_thread_ends_a_wait(void) {
    for (int round = 0; round < 10; round++) {
        Task task = {0};
        MPI_Request requests[2] = {[1] = start(&task)};
        pthread_t thread;
        int index;
        MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, requests);
        pthread_create(&thread, NULL, complete_later, &task);
        MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
        CHECK(index == 1 && !strcmp(task.calls, "qf"));
        pthread_join(thread, NULL);
        MPI_Cancel(requests);
        MPI_Wait(requests, MPI_STATUS_IGNORE);
    }
}

int main(void) {
    begin();
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    callbacks_follow_the_calls();
    the_later_of_free_and_complete_disposes();
    a_callbacks_error_is_the_requests();
    another_thread_ends_a_wait();
    return end();
}

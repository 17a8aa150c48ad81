/* Pointers to the test device's memory, which the CPU cannot touch, are classified in every call. */
#include "check.h"

static MPI_Info info_of(const char *key, const char *value) {
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, key, value);
    return info;
}

static int has(MPI_Info info, const char *key, const char *words) {
    char text[64];
    int length = sizeof text, found;
    MPI_Info_get_string(info, key, &length, text, &found);
    return found && strstr(text, words);
}

static void copy(int *to, const int *from, int count) {
    int position = 0;
    MPI_Pack(from, count, MPI_INT, to, count * sizeof *to, &position, MPI_COMM_SELF);
}

int main(void) {
    MPI_Info device = info_of("farside_memory", "test:device"), used;
    MPI_Win win;
    int *part, *buffer, found[4];
    begin();
    MPI_Comm_get_info(MPI_COMM_WORLD, &used);
    CHECK(has(used, "mpi_memory_alloc_kinds", "mpi,system,test"));

    MPI_Info_set(device, "mpi_minimum_memory_alignment", "1048576");
    MPI_Alloc_mem(sizeof found, device, &buffer);
    MPI_Win_allocate(sizeof found, sizeof *part, device, MPI_COMM_WORLD, &part, &win);
    CHECK(((size_t)buffer | (size_t)part) % 1048576 == 0);
    copy(buffer, (int[]){rank, 10, 20, 30}, 4);
    MPI_Win_fence(0, win);
    MPI_Put(buffer, 2, MPI_INT, next, 0, 1, vector_of(MPI_INT, 2, 2), win);
    MPI_Accumulate(buffer + 2, 1, MPI_INT, next, 1, 1, MPI_INT, MPI_SUM, win);
    MPI_Win_fence(0, win);
    MPI_Compare_and_swap(buffer + 3, buffer + 1, buffer, MPI_INT, next, 2, win);
    MPI_Win_fence(0, win);
    copy(found, part, 4);
    CHECK(found[0] == previous && found[1] == 20 && found[2] == 30 && found[3] == 0);
    MPI_Win_free(&win);

    MPI_Allreduce(MPI_IN_PLACE, buffer, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Sendrecv_replace(buffer, 4, MPI_INT, next, 0, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    copy(found, buffer, 4);
    CHECK(found[0] == 10 * size && found[3] == 30);
    MPI_Aint written = 0, read = 0;
    MPI_Pack_external("external32", (int[]){7}, 1, MPI_INT, buffer, sizeof found, &written);
    MPI_Unpack_external("external32", buffer, written, &read, &found[0], 1, MPI_INT);
    CHECK(found[0] == 7);
    MPI_Free_mem(buffer);

    MPI_Info host = info_of("mpi_assert_memory_alloc_kinds", "mpi,system");
    MPI_Win_allocate(sizeof found, sizeof *part, host, MPI_COMM_WORLD, &part, &win);
    MPI_Win_get_info(win, &used);
    CHECK(has(used, "mpi_assert_memory_alloc_kinds", "mpi,system"));
    MPI_Win_fence(0, win);
    MPI_Put(found, 4, MPI_INT, next, 0, 4, MPI_INT, win);
    MPI_Win_fence(0, win);
    CHECK(part[3] == 30);
    MPI_Win_free(&win);

    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    REFUSED(MPI_ERR_NO_MEM, "bytes free", MPI_Alloc_mem(1 << 30, device, &buffer));
    REFUSED(MPI_ERR_INFO_VALUE, "managed", MPI_Alloc_mem(8, info_of("farside_memory", "gpu"), &buffer));
    return end();
}

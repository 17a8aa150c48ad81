/* The test device's memory, which neither the CPU nor the kernel can touch, is written to files and read back. */
#include "files.h"

enum { N = 5000 };

int main(int argc, char **argv) {
    int data[N], found[N], *device;
    MPI_Info info;
    MPI_Request request;
    begin_in(argv[1]);
    MPI_Info_create(&info);
    MPI_Info_set(info, "farside_memory", "test:device");
    MPI_Alloc_mem(2 * sizeof data, info, &device);
    MPI_File file = opened("device", SCRATCH);
    for (int way = 0; way < 3; way++) {
        for (int i = 0; i < N; i++) data[i] = (i * size + rank) * 3 + way;
        MPI_Pack(data, N, MPI_INT, device, sizeof data, &(int){0}, MPI_COMM_SELF);
        interleave(file, 5, size);
        if (way == 2) OK(MPI_File_set_view(file, rank * sizeof data, MPI_INT, MPI_INT, "external32", MPI_INFO_NULL));
        OK((way ? MPI_File_write_all : MPI_File_write)(file, device, N, MPI_INT, IGNORE));
        OK(MPI_File_read_at(file, 0, found, N, MPI_INT, IGNORE));
        CHECK(!memcmp(found, data, sizeof data));
        OK((way ? MPI_File_iread_at_all : MPI_File_iread_at)(file, 0, device + N, N, MPI_INT, &request));
        OK(MPI_Wait(&request, IGNORE));
        MPI_Pack(device + N, N, MPI_INT, memset(found, 0, sizeof found), sizeof found, &(int){0}, MPI_COMM_SELF);
        CHECK(!memcmp(found, data, sizeof data));
    }
    OK(MPI_File_close(&file));
    return end();
}

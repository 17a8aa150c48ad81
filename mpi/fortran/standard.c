/* The rest of the Fortran library for the standard ABI: the slow cases of standard.h, and what only mpi_f08 has. */
#include "standard.h"

#include <stdio.h>

/* A compiler may align a common block as widely as this. */
_Alignas(64) struct Sentinels farside_sentinels_;

int count_peers(MPI_Comm comm) {
    int is_inter, size = 0;
    if (comm && comm != MPI_COMM_NULL && PMPI_Comm_test_inter(comm, &is_inter) == MPI_SUCCESS)
        (is_inter ? PMPI_Comm_remote_size : PMPI_Comm_size)(comm, &size);
    return size;
}

int count_neighbours(MPI_Comm comm, bool outgoing) {
    int topology = MPI_UNDEFINED, in = 0, out = 0, other;
    if (comm && comm != MPI_COMM_NULL) PMPI_Topo_test(comm, &topology);
    switch (topology) {
    case MPI_CART: PMPI_Cartdim_get(comm, &in); return 2 * in;
    case MPI_GRAPH: PMPI_Comm_rank(comm, &other), PMPI_Graph_neighbors_count(comm, other, &in); return in;
    case MPI_DIST_GRAPH: PMPI_Dist_graph_neighbors_count(comm, &in, &out, &other);
    }
    return outgoing ? out : in;
}

bool is_empty(const CFI_cdesc_t *array) {
    for (int axis = 0; axis < array->rank; axis++)
        if (array->dim[axis].extent <= 0) return true;
    return false;
}

bool is_root(int root, MPI_Comm comm) {
    int is_inter, rank = MPI_ROOT;
    if (comm && comm != MPI_COMM_NULL && PMPI_Comm_test_inter(comm, &is_inter) == MPI_SUCCESS && !is_inter)
        PMPI_Comm_rank(comm, &rank);
    return rank == root;
}

Buffer to_section(const CFI_cdesc_t *array, MPI_Count count, MPI_Datatype datatype, Role role) {
    Buffer buffer = {array->base_addr, count, datatype, NULL};
    Dimension dimensions[1 + CFI_MAX_RANK];
    dimensions[0] = (Dimension){array->elem_len, 1};
    for (int axis = 0; axis < array->rank; axis++) {
        const CFI_dim_t *given = &array->dim[axis];
        dimensions[1 + axis] = (Dimension){given->extent > 0 ? given->extent : 0, given->sm};
    }
    farside_fortran_section(&buffer, role, dimensions, 1 + array->rank);
    return buffer;
}

/* Procedures without a C function. */

void MPI_Sizeof_f08ts(CFI_cdesc_t *x, MPI_Fint *size, MPI_Fint *ierror) {
    *size = x->elem_len;
    succeed(ierror);
}
ALIAS(PMPI_Sizeof_f08ts, MPI_Sizeof_f08ts);

void MPI_F_sync_reg_f08ts(void *buffer) { (void)buffer; }
ALIAS(PMPI_F_sync_reg_f08ts, MPI_F_sync_reg_f08ts);

void mpi_status_f2f08_f08_(MPI_Status *from, MPI_Status *to, MPI_Fint *ierror) {
    int code = PMPI_Status_c2f08(to_status(from), to_status(to));
    if (ierror) *ierror = code;
}
ALIAS(pmpi_status_f2f08_f08_, mpi_status_f2f08_f08_);
ALIAS(mpi_status_f082f_f08_, mpi_status_f2f08_f08_);
ALIAS(pmpi_status_f082f_f08_, mpi_status_f2f08_f08_);

/* Tells the C library about gfortran, for MPI_Abi_get_fortran_info and MPI_Abi_get_fortran_booleans. */
__attribute__((constructor)) static void describe_the_compiler(void) {
    static const struct {
        const char *type;
        int smallest, largest;
    } KINDS[] = {{"logical", 1, 16}, {"integer", 1, 16}, {"real", 2, 16}, {"complex", 4, 32}};
    MPI_Info info;
    char key[MPI_MAX_INFO_KEY];
    PMPI_Abi_get_fortran_info(&info);
    if (info != MPI_INFO_NULL) {
        PMPI_Info_free(&info);
        return;
    }
    PMPI_Info_create(&info);
    PMPI_Info_set(info, "mpi_logical_size", "4");
    PMPI_Info_set(info, "mpi_integer_size", "4");
    PMPI_Info_set(info, "mpi_real_size", "4");
    PMPI_Info_set(info, "mpi_double_precision_size", "8");
    PMPI_Info_set(info, "mpi_double_complex_supported", "true");
    for (size_t kind = 0; kind < sizeof KINDS / sizeof *KINDS; kind++)
        for (int size = KINDS[kind].smallest; size <= KINDS[kind].largest; size *= 2) {
            bool is_half_precision = size == KINDS[kind].smallest && size > 1;
            snprintf(key, sizeof key, "mpi_%s%d_supported", KINDS[kind].type, size);
            PMPI_Info_set(info, key, is_half_precision ? "false" : "true");
        }
    PMPI_Abi_set_fortran_info(info);
    PMPI_Info_free(&info);
    for (int size = 1; size <= 16; size *= 2) {
        char truth[16], falsehood[16];
        int is_set;
        PMPI_Abi_get_fortran_booleans(size, truth, falsehood, &is_set);
        if (!is_set) PMPI_Abi_set_fortran_booleans(size, (char[16]){1}, (char[16]){0});
    }
}

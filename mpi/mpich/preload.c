/* What `farside run --abi mpich` preloads in the name of libmpi.so.12.
 *
 * The loader looks for no library whose name it has already met, so a preloaded one wins over an RPATH. This one
 * only depends on the real library, which thus comes after a profiler that the program is linked with, as MPICH's
 * would. Any process of the job may load it, so it waits for MPI_Init to refuse a program that has another ABI. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

static void refuse(const char *abi, const char *remedy) {
    fprintf(stderr, "farside: %s was built for %s, and not for MPICH's ABI; %s\n", program_invocation_name, abi, remedy);
    exit(EXIT_FAILURE);
}

/* The function `name` that the program would have got without this library. */
static void *next(const char *name) {
    if (dlopen("libmpi.so.40", RTLD_LAZY | RTLD_NOLOAD)) refuse("Open MPI", "build it with MPICH or with Farside's mpicc");
    void *standard = dlopen("libmpi_abi.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (standard && dlsym(standard, "PMPI_Comm_rank") != dlsym(RTLD_DEFAULT, "PMPI_Comm_rank"))
        refuse("the standard ABI", "run it without --abi mpich");
    return dlsym(RTLD_NEXT, name);
}

#define FORWARD(name, parameters, arguments) \
    int name parameters { return ((__typeof__(name) *)next(#name))arguments; }

FORWARD(MPI_Init, (int *argc, char ***argv), (argc, argv))
FORWARD(PMPI_Init, (int *argc, char ***argv), (argc, argv))
FORWARD(MPI_Init_thread, (int *argc, char ***argv, int required, int *provided), (argc, argv, required, provided))
FORWARD(PMPI_Init_thread, (int *argc, char ***argv, int required, int *provided), (argc, argv, required, provided))

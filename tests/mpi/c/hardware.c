/* Splits by hardware, and the description of the environment.
 *
 * The arguments are two cpus. hwloc is told that each is a core with a NUMA domain of its own, in one package.
 * Rank 0 may run on both, and the others take turns. */
#define _GNU_SOURCE
#include <sched.h>
#include <unistd.h>

#include "check.h"

enum { MOST = 8, NONE = -1 };
static const MPI_Comm world = MPI_COMM_WORLD;
static char hosts[MOST][MPI_MAX_PROCESSOR_NAME];

static int cpu_of(int member) { return member ? member % 2 : NONE; }
static int anywhere(int member) { return 0; }
static int nowhere(int member) { return NONE; }

static int says(MPI_Info info, const char *key, const char *expected) {
    char value[MPI_MAX_INFO_VAL] = "";
    int length = sizeof value, flag;
    MPI_Info_get_string(info, key, &length, value, &flag);
    return !strcmp(value, expected);
}

/* The ranks of the world in `group`, in its order, as digits. */
static const char *digits(MPI_Group group, char *text) {
    MPI_Group all;
    int count, member;
    MPI_Comm_group(world, &all);
    MPI_Group_size(group, &count);
    for (int i = 0; i < count; i++) MPI_Group_translate_ranks(group, 1, &i, all, &member), text[i] = '0' + member;
    text[count] = 0;
    return text;
}

/* Those of `group` on this host in the same place as this rank, in falling order. */
static const char *beside(MPI_Group group, int (*place)(int), char *text) {
    char members[MOST + 1], *end = text;
    for (int i = strlen(digits(group, members)); i-- && place(rank) != NONE;) {
        int member = members[i] - '0';
        if (!strcmp(hosts[member], hosts[rank]) && place(member) == place(rank)) *end++ = members[i];
    }
    *end = 0;
    return text;
}

static void splits(MPI_Comm comm, int type, const char *resource, int (*place)(int)) {
    char expected[2][MOST + 1] = {"", "-"}, found[MOST + 1];
    int (*group_of_side[])(MPI_Comm, MPI_Group *) = {MPI_Comm_group, MPI_Comm_remote_group}, is_inter;
    MPI_Group group;
    MPI_Comm part;
    MPI_Info info;
    variant = resource;
    MPI_Comm_test_inter(comm, &is_inter);
    for (int side = 0; side <= is_inter; side++) group_of_side[side](comm, &group), beside(group, place, expected[side]);
    MPI_Info_create(&info);
    if (type != MPI_COMM_TYPE_HW_UNGUIDED) MPI_Info_set(info, "mpi_hw_resource_type", resource);
    MPI_Comm_split_type(comm, type, -rank, info, &part);
    CHECK((part != MPI_COMM_NULL) == (expected[0][0] && expected[1][0]));
    for (int side = 0; side <= is_inter && part != MPI_COMM_NULL; side++) {
        group_of_side[side](part, &group);
        CHECK(!strcmp(digits(group, found), expected[side]) && says(info, "mpi_hw_resource_type", resource));
    }
}

static void splits_every_way(MPI_Comm comm) {
    splits(comm, MPI_COMM_TYPE_SHARED, "-", anywhere);
    for (int turn = 0; turn < 2; turn++) {
        int type = turn ? MPI_COMM_TYPE_RESOURCE_GUIDED : MPI_COMM_TYPE_HW_GUIDED;
        splits(comm, type, "mpi_shared_memory", anywhere);
        splits(comm, type, "hwloc://Package", anywhere);
        splits(comm, type, "socket", anywhere);
        splits(comm, type, "hwloc://NUMANode", cpu_of);
        splits(comm, type, "core", cpu_of);
        splits(comm, type, "hwloc://L3Cache", nowhere);
        splits(comm, type, "teapot", nowhere);
    }
    if (strcmp(hosts[0], hosts[size - 1]))
        splits(comm, MPI_COMM_TYPE_HW_UNGUIDED, "hwloc://Machine", anywhere);
    else
        splits(comm, MPI_COMM_TYPE_HW_UNGUIDED, "hwloc://NUMANode", cpu_of);
}

static void the_environment_is_as_before(MPI_Info before) {
    char key[MPI_MAX_INFO_KEY], value[MPI_MAX_INFO_VAL];
    MPI_Info after;
    int keys[2], flag;
    CHECK(chdir("/") == 0);
    MPI_Info_create_env(0, NULL, &after);
    MPI_Info_get_nkeys(before, &keys[0]);
    MPI_Info_get_nkeys(after, &keys[1]);
    CHECK(keys[0] == keys[1]);
    for (int n = 0; n < keys[0]; n++) {
        MPI_Info_get_nthkey(before, n, key);
        MPI_Info_get(before, key, sizeof value - 1, value, &flag);
        CHECK(says(after, key, value) && says(MPI_INFO_ENV, key, value));
    }
    sprintf(value, "%d", size);
    CHECK(says(before, "maxprocs", value) && says(before, "host", hosts[rank]));
}

int main(int argc, char **argv) {
    char text[200];
    MPI_Comm half, inter, part;
    MPI_Info before, resources;
    cpu_set_t cpus = {0};
    int length;
    MPI_Info_create_env(argc, argv, &before);
    begin();
    MPI_Get_processor_name(hosts[rank], &length);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_CHAR, hosts, sizeof *hosts, MPI_CHAR, world);
    the_environment_is_as_before(before);

    sprintf(text, "pack:1 numa:2 core:1 pu:1(indexes=%s,%s)", argv[1], argv[2]);
    setenv("HWLOC_SYNTHETIC", text, 1);
    setenv("HWLOC_THISSYSTEM", "1", 1);
    for (int cpu = 0; cpu < 2; cpu++)
        if (cpu_of(rank) != !cpu) CPU_SET(atoi(argv[1 + cpu]), &cpus);
    CHECK(sched_setaffinity(0, sizeof cpus, &cpus) == 0);
    MPI_Get_hw_resource_info(&resources);
    CHECK(says(resources, "hwloc://Package", "true") && says(resources, "hwloc://L3Cache", ""));
    CHECK(says(resources, "hwloc://NUMANode", rank ? "true" : "false"));

    splits_every_way(world);
    splits(MPI_COMM_SELF, MPI_COMM_TYPE_HW_UNGUIDED, "", nowhere);
    MPI_Comm_split(world, rank < 2, 0, &half);
    MPI_Intercomm_create(half, 0, world, rank < 2 ? 2 : 0, 0, &inter);
    splits_every_way(inter);
    CHECK(MPI_Comm_disconnect(&inter) == MPI_SUCCESS);
    MPI_Comm_split_type(world, rank == 1 ? MPI_UNDEFINED : MPI_COMM_TYPE_HW_UNGUIDED, 0, MPI_INFO_NULL, &part);
    CHECK((part == MPI_COMM_NULL) == (rank == 1));
    return end();
}

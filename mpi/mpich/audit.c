/* A module for LD_AUDIT that gives a program Farside's libraries when it asks for MPICH's.
 *
 * The loader shows it each name before any search, so it wins over an RPATH, a path in dlopen, and a script that sets
 * LD_LIBRARY_PATH. Unlike a preloaded library it adds no symbols: profilers, stubs of MPI in serial libraries, and
 * processes that ask for no MPI are as they were.
 *
 * It calls nothing, because a second C library in the process upsets valgrind. */
#define _GNU_SOURCE
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stddef.h>

#define LENGTH(text) (sizeof text - 1)

static const char VARIABLE[] = "LD_AUDIT=", ITSELF[] = "/farside-audit.so";
static const char LIBRARIES[][24] = {"/libmpi.so.12", "/libmpifort.so.12"};

/* Each name also stands for those with more of a version, as libmpi.so.12.6.2. */
static const struct {
    char name[20];
    int library;
} NAMES[] = {{"libmpi.so.12", 0}, {"libmpich.so.12", 0}, {"libmpifort.so.12", 1}, {"libmpichfort.so.12", 1}};

/* Those of LIBRARIES, in the folder of this module. */
static char paths[2][PATH_MAX];

static bool starts_with(const char *text, const char *start) {
    while (*start && *text == *start) text++, start++;
    return !*start;
}

static void find_folder(const char *list) {
    for (const char *entry = list, *at = list; *at; at++) {
        if (*at == ':') entry = at + 1;
        if (!starts_with(at, ITSELF) || at - entry > PATH_MAX - (ptrdiff_t)sizeof *LIBRARIES) continue;
        for (int library = 0; library < 2; library++) {
            char *end = paths[library];
            for (const char *from = entry; from < at;) *end++ = *from++;
            for (const char *from = LIBRARIES[library]; *from;) *end++ = *from++;
        }
        return;
    }
}

__attribute__((constructor)) static void start(int argc, char **argv, char **environment) {
    (void)argc, (void)argv;
    for (; *environment; environment++)
        if (starts_with(*environment, VARIABLE)) find_folder(*environment + LENGTH(VARIABLE));
}

/* What this module uses is the same in every version of the interface. */
unsigned la_version(unsigned version) { return version; }

char *la_objsearch(const char *path, uintptr_t *cookie, unsigned stage) {
    const char *name = path;
    (void)cookie;
    if (stage != LA_SER_ORIG) return (char *)path;
    for (const char *at = path; *at; at++)
        if (*at == '/') name = at + 1;
    /* Each process with Open MPI would take itself for a whole job. The loader's error shows this name. */
    if (starts_with(name, "libmpi.so.40")) return "libmpi.so.40-is-Open-MPI-and-not-MPICH";
    /* Bindings open this name to learn which ABI there is. */
    if (starts_with(name, "libmpi.so") && !name[LENGTH("libmpi.so")]) name = NAMES[0].name;
    for (size_t known = 0; known < sizeof NAMES / sizeof *NAMES; known++)
        if (starts_with(name, NAMES[known].name) && *paths[0]) return paths[NAMES[known].library];
    return (char *)path;
}

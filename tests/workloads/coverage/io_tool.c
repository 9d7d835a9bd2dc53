// Stands in for an I/O profiler such as Darshan: it defines PMPI_Init too, and forwards with RTLD_NEXT.
#define _GNU_SOURCE
#include <dlfcn.h>

#include "workload.h"

int MPI_Init(int *argc, char ***argv) {
    SAY("\"tool\": \"%s\"", "io");
    int (*next)(int *, char ***) = (int (*)(int *, char ***))dlsym(RTLD_NEXT, "PMPI_Init");
    return next(argc, argv);
}

int PMPI_Init(int *argc, char ***argv) __attribute__((alias("MPI_Init")));

// Preloaded into an MPI program, this counts its calls other than polls, and prints the counts as it exits.
#include "../workload.h"

// No counted function has more than twelve parameters, and each of them fits a long.
#define PARAMETERS                                                                                           \
    long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l
#define COUNT(name)                                                                                          \
    int PMPI_##name(PARAMETERS);                                                                             \
    static long long name##_calls;                                                                           \
    int MPI_##name(PARAMETERS) {                                                                             \
        name##_calls++;                                                                                      \
        return PMPI_##name(a, b, c, d, e, f, g, h, i, j, k, l);                                              \
    }                                                                                                        \
    __attribute__((destructor)) static void say_##name(void) {                                               \
        SAY("\"counted\": \"MPI_%s\", \"count\": %lld", #name, name##_calls);                                \
    }

COUNT(Allreduce)
COUNT(Alltoall)
COUNT(Barrier)
COUNT(Bcast)
COUNT(Gather)
COUNT(Irecv)
COUNT(Isend)
COUNT(Recv)
COUNT(Reduce)
COUNT(Send)
COUNT(Sendrecv)
COUNT(Wait)
COUNT(Waitall)
COUNT(Waitany)

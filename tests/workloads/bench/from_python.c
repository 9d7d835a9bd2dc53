// A library that times messages to itself for a Python program: on its caller's thread, or on one with no
// Python frames.
#include <mpi.h>
#include <pthread.h>

#include "../workload.h"

static long long rounds;

static void *exchange(void *unused) {
    double value = 0;
    double copy = 0;
    MPI_Init(NULL, NULL);
    long long start = now_ns();
    for (long long i = 0; i < rounds; i++) {
        MPI_Send(&value, 1, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD);
        MPI_Recv(&copy, 1, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    SAY("\"ns\": %f", (double)(now_ns() - start) / (double)(2 * rounds));
    MPI_Finalize();
    return unused;
}

void run(int count, int is_native) {
    pthread_t thread;
    rounds = count;
    if (is_native) {
        REQUIRE(pthread_create(&thread, NULL, exchange, NULL) == 0 && pthread_join(thread, NULL) == 0);
    } else {
        exchange(NULL);
    }
}

// Two nested teams run one region at once. With an argument, each has shared data of its own.
#include "workload.h"

#include <omp.h>
#include <pthread.h>

static pthread_barrier_t everyone;

int main(int argc, char **argv) {
    (void)argv;
    omp_set_max_active_levels(2);
    pthread_barrier_init(&everyone, NULL, 4);
#pragma omp parallel num_threads(2)
    if (argc > 1) {
        volatile int own = 0;
#pragma omp parallel num_threads(2)
        own = pthread_barrier_wait(&everyone);
        REQUIRE(own <= 0);
    } else {
#pragma omp parallel num_threads(2)
        pthread_barrier_wait(&everyone);
    }
    return 0;
}

// Starts as many OpenMP threads as its argument says, and after the gate runs 20 regions that compute.
#include "workload.h"

static void run_region(int threads, long long ns) {
#pragma omp parallel num_threads(threads)
    BURN(ns);
}

int main(int argc, char **argv) {
    if (argc > 1) {
        run_region(atoi(argv[1]), 0);
    }
    gate("start");
    for (int round = 0; round < 20; round++) {
        run_region(1, 5 * MS);
    }
    SAY("\"cpu_ns\": %lld", clock_ns(CLOCK_PROCESS_CPUTIME_ID));
    gate("end");
    return 0;
}

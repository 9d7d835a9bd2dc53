// Time steps of a serial phase and a parallel one, which last 20 ms and 80 ms divided by the threads.
// EXTRA lengthens the serial phase. Phases end at fixed times, so that delays do not add up.

#include "workload.h"

#include <omp.h>
#include <sched.h>

#ifndef EXTRA
#define EXTRA 0
#endif

static long long deadline;

KEEP static void assemble(void) {
    deadline += (20 + EXTRA) * MS;
    SPIN(deadline - now_ns());
}

KEEP static void relax(void) {
    deadline += 80 * MS / omp_get_max_threads();
#pragma omp parallel
    SPIN(deadline - now_ns());
}

int main(void) {
    // Other work would take its samples away, so it outranks that where it may.
    (void)sched_setscheduler(0, SCHED_RR, &(struct sched_param){.sched_priority = 1});
    long long start = now_ns();
    long long parallel = 0;
    deadline = start;
    for (int step = 0; step < 15; step++) {
        assemble();
        long long fork = now_ns();
        relax();
        parallel += now_ns() - fork;
    }
    SAY("\"whole\": %lld, \"parallel\": %lld", now_ns() - start, parallel);
    return 0;
}

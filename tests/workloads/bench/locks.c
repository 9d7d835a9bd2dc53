// Times updates that each take a lock of their own, which is never contended: locks SWEEPS.
#include <omp.h>

#include "../workload.h"

enum { ENTRIES = 200000 };

static omp_lock_t locks[ENTRIES];
static double sums[ENTRIES];

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    long long sweeps = strtoll(argv[1], NULL, 10);
    for (int i = 0; i < ENTRIES; i++) {
        omp_init_lock(&locks[i]);
    }
    long long start = now_ns();
    for (long long sweep = 0; sweep < sweeps; sweep++) {
#pragma omp parallel for num_threads(2)
        for (int i = 0; i < ENTRIES; i++) {
            omp_set_lock(&locks[i]);
            sums[i] += (double)sweep;
            omp_unset_lock(&locks[i]);
        }
    }
    SAY("\"ns\": %f, \"sum\": %f", 2.0 * (double)(now_ns() - start) / (double)(sweeps * ENTRIES), sums[0]);
    return 0;
}

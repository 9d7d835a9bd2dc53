// One thread takes its time, and the others wait for it in the construct that the argument names.
#include <omp.h>

#include "planted.h"

enum { THREADS = 6 };

KEEP static int slow(int turn) {
    if (turn == 0) {
        sleep_ns(25 * MS);
    }
    return turn;
}

int main(int argc, char **argv) {
    read_arguments(argc, argv);
    int sum = 0;
    for (int step = 0; step < STEPS; step++) {
        if (is("reduction")) {
#pragma omp parallel for num_threads(THREADS) reduction(+ : sum)
            for (int i = 0; i < THREADS; i++) {
                sum += slow(i);
            }
        } else if (is("copyprivate")) {
#pragma omp parallel num_threads(THREADS)
            {
                int value = 0;
#pragma omp single copyprivate(value)
                value = slow(0);
                REQUIRE(value == 0);
            }
        } else {
#pragma omp parallel for num_threads(THREADS) ordered(1)
            for (int i = 0; i < THREADS; i++) {
#pragma omp ordered depend(sink : i - 1)
                slow(i);
#pragma omp ordered depend(source)
            }
        }
    }
    return sum < 0;
}

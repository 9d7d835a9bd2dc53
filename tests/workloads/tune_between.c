// Loses time between its regions, where their own times do not show it. Prints the sizes of its two teams.
// With "handoff", the first region is faster on a team, but the code after it is then much slower.
// With "buffers", each step pays for every thread that the program may start, whatever its teams.
#include <omp.h>

#include "workload.h"

static void spend(double milliseconds) {
    double end = omp_get_wtime() + milliseconds / 1e3;
    while (omp_get_wtime() < end) {
    }
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    int handoff = strcmp(argv[1], "handoff") == 0;
    int teams[2] = {0, 0};
    for (int step = 0; step < 20; step++) {
#pragma omp parallel
#pragma omp master
        {
            teams[0] = omp_get_num_threads();
            spend(2.0 / teams[0]);
        }
        spend(6 * ((handoff ? teams[0] : omp_get_max_threads()) - 1));
#pragma omp parallel
#pragma omp master
        {
            teams[1] = omp_get_num_threads();
            spend(teams[1] > 1 ? 2 : 0.2);
        }
    }
    printf("%d %d\n", teams[0], teams[1]);
    return 0;
}

// Regions that report their team sizes. Each sleeps 20 ms for every thread, so a team of one is best
// by more than a busy machine delays it. It fails if `fragile` gets fewer threads than the variable NEEDS
// asks for.

#include "workload.h"

#include <omp.h>
#include <sched.h>

static void work(int *team) {
    if (omp_get_thread_num() == 0) {
        *team = omp_get_num_threads();
        sleep_ns(*team * 20 * MS);
    }
}

KEEP static int plain(int *inner) {
    int team = 0;
#pragma omp parallel
    {
        work(&team);
        if (omp_get_thread_num() == 0) {
#pragma omp parallel
            *inner = omp_get_level();
        }
    }
    return team;
}

KEEP static int fragile(void) {
    int team = 0;
#pragma omp parallel
    work(&team);
    return team;
}

KEEP static int clause(void) {
    int team = 0;
#pragma omp parallel num_threads(3)
    team = omp_get_num_threads();
    return team;
}

KEEP static int conditional(int wanted) {
    int team = 0;
#pragma omp parallel if (wanted)
    team = omp_get_num_threads();
    return team;
}

int main(int argc, char **argv) {
    (void)argv;
    (void)sched_setscheduler(0, SCHED_RR, &(struct sched_param){.sched_priority = 1});
    int inner = 0;
    int teams[] = {plain(&inner), fragile(), clause(), conditional(argc > 9)};
    const char *needs = getenv("NEEDS");
    REQUIRE(needs == NULL || teams[1] >= strtol(needs, NULL, 10));
    REQUIRE(inner == 2 && omp_get_max_threads() > 1);
    printf("plain=%d fragile=%d clause=%d if=%d\n", teams[0], teams[1], teams[2], teams[3]);
    return 0;
}

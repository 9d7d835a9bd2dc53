// Says which signals it gets, and runs an OpenMP region after each. SIGRTMIN + 1 ends it, with status 7.
// With the argument own-group, it first leaves its process group, as `timeout` does.
// With the argument stoppable, SIGTSTP stops it.
#define _GNU_SOURCE
#include <signal.h>

#include "workload.h"

static void run_region(void) {
#pragma omp parallel num_threads(1)
    sleep_ns(1);
}

int main(int argc, char **argv) {
    const char *manner = argc > 1 ? argv[1] : "";
    sigset_t taken;
    sigfillset(&taken);
    if (strcmp(manner, "stoppable") == 0) {
        sigdelset(&taken, SIGTSTP);
    }
    REQUIRE(sigprocmask(SIG_BLOCK, &taken, NULL) == 0);
    REQUIRE(strcmp(manner, "own-group") != 0 || setpgid(0, 0) == 0);
    SAY("\"gate\": \"%s\"", "ready");
    for (int signal = 0; signal != SIGRTMIN + 1;) {
        siginfo_t info;
        signal = sigwaitinfo(&taken, &info);
        if (signal > 0) {
            run_region();
            SAY("\"from_parent\": %s, \"signal\": %d", info.si_pid == getppid() ? "true" : "false", signal);
        }
    }
    return 7;
}

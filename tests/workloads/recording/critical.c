// A small OpenMP program with known counts, in the situation that its argument names. Built as a library, it
// is the plug-in that host.c loads.
#define _GNU_SOURCE
#include "account.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static KEEP void work(int threads, int rounds) {
    for (int round = 0; round < rounds; round++) {
        count_call("GOMP_parallel");
#pragma omp parallel num_threads(threads)
        {
            count_call("GOMP_critical_start");
#pragma omp critical
            SPIN(MS / 10);
        }
    }
}

// Any system call that the rest of this program does not need ends it.
static void confine(void) {
#define ALLOW(name) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##name, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        ALLOW(write),
        ALLOW(getpid),
        ALLOW(exit),
        ALLOW(exit_group),
        ALLOW(futex),
        ALLOW(brk),
        ALLOW(mmap),
        ALLOW(munmap),
        ALLOW(mprotect),
        ALLOW(madvise),
        ALLOW(clone),
        ALLOW(clone3),
        ALLOW(wait4),
        ALLOW(rseq),
        ALLOW(set_robust_list),
        ALLOW(rt_sigaction),
        ALLOW(rt_sigprocmask),
        ALLOW(getrandom),
        ALLOW(clock_gettime),
        ALLOW(clock_nanosleep),
        ALLOW(faccessat),
#ifdef SYS_access
        ALLOW(access),
#endif
        BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog program = {sizeof filter / sizeof filter[0], filter};
    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

void plugin(void) {
    work(2, 30);
    say_account(-1);
}

int main(int argc, char **argv) {
    const char *situation = argc > 1 ? argv[1] : "";
    if (strstr(situation, "seccomp") != NULL) {
        confine();
    }
    attach_gate();
    if (strcmp(situation, "brief") == 0) {
        work(2, 1);
    } else if (strstr(situation, "fork") != NULL) {
        // libgomp's pool does not survive a fork, so there is none before it.
        work(1, 10);
        pid_t child = fork();
        if (child == 0) {
            memset(&account, 0, sizeof account);
        }
        gate("forked");
        work(2, child == 0 ? 7 : 5);
        say_account(-1);
        int status = 0;
        REQUIRE(child == 0 || (waitpid(child, &status, 0) == child && status == 0));
    } else {
        plugin();
    }
    gate("end");
    return argc > 2 ? atoi(argv[2]) : 0;
}

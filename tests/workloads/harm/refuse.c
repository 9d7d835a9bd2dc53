// refuse perf|bpf COMMAND...: runs a command for which that system call fails, as under a strict kernel or in
// a container. It needs root, since a filter without no_new_privs lets the command gain file capabilities.
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "workload.h"

int main(int argc, char **argv) {
    REQUIRE(argc > 2);
    unsigned refused = strcmp(argv[1], "bpf") == 0 ? SYS_bpf : SYS_perf_event_open;
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, refused, 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EACCES),
    };
    struct sock_fprog filter = {sizeof steps / sizeof steps[0], steps};
    REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    execvp(argv[2], argv + 2);
    return 127;
}

// Hides a folder and runs a command, by the bare system call that a program in Go makes.
#include <linux/sched.h>
#include <sys/mount.h>
#include <sys/syscall.h>

#include "workload.h"

int main(int argc, char **argv, char **environment) {
    REQUIRE(argc > 2 && syscall(SYS_unshare, CLONE_NEWNS) == 0);
    REQUIRE(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    REQUIRE(mount("none", argv[1], "tmpfs", 0, NULL) == 0);
    argv[1] = "env";
    return (int)syscall(SYS_execve, "/usr/bin/env", argv + 1, environment);
}

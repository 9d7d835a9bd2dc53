// Makes OpenMP calls at a rate, or under limits, that strain a recorder: threads MODE COUNT.
#include <linux/futex.h>
#include <omp.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "../workload.h"

enum { TEAM = 2, BIG_FRAME = 40 << 10 };

static volatile long sink;
static omp_lock_t shared_lock;

static void lock_often(long count) {
    omp_lock_t own;
    omp_init_lock(&own);
    for (long i = 0; i < count; i++) {
        omp_set_lock(&own);
        omp_unset_lock(&own);
    }
    omp_destroy_lock(&own);
}

static void locks(long count) {
#pragma omp parallel num_threads(TEAM)
    lock_often(count);
}

static KEEP void hold_long(void) {
    SPIN(200 * MS);
}

// After `count` free locks each, one thread waits for the other once.
static void one_wait(long count) {
#pragma omp parallel num_threads(TEAM)
    {
        lock_often(count);
        if (omp_get_thread_num() == 0) {
            omp_set_lock(&shared_lock);
        }
#pragma omp barrier
        if (omp_get_thread_num() == 0) {
            hold_long();
        } else {
            long long start = now_ns();
            omp_set_lock(&shared_lock);
            SAY("\"waited\": %lld", now_ns() - start);
        }
        omp_unset_lock(&shared_lock);
    }
}

static void tasks(long count) {
#pragma omp parallel num_threads(TEAM)
#pragma omp single
    for (long i = 0; i < count; i++) {
#pragma omp task
        sink = i;
    }
}

static void chunks(long count) {
#pragma omp parallel for schedule(dynamic) num_threads(TEAM)
    for (long i = 0; i < count; i++) {
        sink = i;
    }
}

static void team(long count) {
    for (int round = 0; round < 5; round++) {
#pragma omp parallel num_threads(count)
        {
#pragma omp barrier
        }
    }
}

// Each level is a call path of its own, under a large frame.
static KEEP void descend(long depth) { // NOLINT(misc-no-recursion)
#pragma omp barrier
    if (depth > 1) {
        descend(depth - 1);
    }
    sink = depth;
}

static KEEP void paths(long count) {
    volatile unsigned char frame[BIG_FRAME];
    frame[0] = 0;
    descend(count);
    sink = frame[0];
}

// A team of 16, and then `count` megabytes.
static void allocate(long count) {
    team(16);
    void *volatile memory = malloc((size_t)count << 20);
    REQUIRE(memory != NULL);
    free(memory);
}

// Uses up its file descriptors before its team starts.
static void no_descriptors(long count) {
    struct rlimit limit = {64, 64};
    lock_often(1);
    REQUIRE(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    while (dup(STDOUT_FILENO) >= 0) {
    }
    team(count);
}

// Floods the kernel for `count` ms, and then has one thread wait for the other.
static void system_calls(long count) {
    long long made = 0;
    for (long long end = now_ns() + count * MS; now_ns() < end; made++) {
        syscall(SYS_getppid);
    }
    SAY("\"made\": %lld", made);
    one_wait(0);
}

// Wakes nobody `count` times, slowly enough for any budget. Then it sleeps in the same call.
static void futexes(long count) {
    static int word;
    for (long i = 0; i < count; i++) {
        REQUIRE(syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0) == 0);
        for (long long end = now_ns() + 50000; now_ns() < end;) {
        }
    }
    struct timespec pause = {.tv_nsec = 100 * MS};
    long long start = now_ns();
    REQUIRE(syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &pause, NULL, 0) == -1);
    SAY("\"slept\": %lld", now_ns() - start);
}

// Regions without a pause, until the file `stop` appears.
static void busy(long count) {
    long long made = 0;
    gate("start");
    for (; access("stop", F_OK) != 0; made += count) {
        for (long i = 0; i < count; i++) {
#pragma omp parallel num_threads(1)
            sink = i;
        }
    }
    SAY("\"made\": %lld", made);
}

static const struct {
    const char *name;
    void (*run)(long);
} MODES[] = {{"locks", locks},       {"one_wait", one_wait},
             {"tasks", tasks},       {"chunks", chunks},
             {"team", team},         {"paths", paths},
             {"allocate", allocate}, {"no_descriptors", no_descriptors},
             {"busy", busy},         {"system_calls", system_calls},
             {"futexes", futexes}};

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    omp_init_lock(&shared_lock);
    for (size_t i = 0; i < sizeof MODES / sizeof *MODES; i++) {
        if (strcmp(argv[1], MODES[i].name) == 0) {
            MODES[i].run(strtol(argv[2], NULL, 10));
            return 0;
        }
    }
    return 2;
}

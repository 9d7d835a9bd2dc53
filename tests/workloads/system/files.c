// Uses files in a way that is known: files small|storm|killed|odd|mapped.
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/stat.h>

#include "../workload.h"

enum { CALLS = 200000, PAGES = 512, PAGE = 4096 };

static int create(const char *path) {
    int file = open(path, O_CREAT | O_RDWR | O_TRUNC, 0600);
    REQUIRE(file >= 0);
    return file;
}

static KEEP void write_bytes(int file, int count) {
    for (int i = 0; i < count; i++) {
        REQUIRE(write(file, "x", 1) == 1); // small writes
    }
}

static KEEP void look_for_missing(void) {
    for (int i = 0; i < CALLS; i++) {
        REQUIRE(open("missing.conf", O_RDONLY) < 0); // storm
    }
}

// Its file is renamed, copied inside the kernel, and has a name that a terminal or a page would act on.
static void use_odd_files(void) {
    int first = create("first.tmp"), copy = create("<b>\033[31m\xff.dat");
    write_bytes(first, 3);
    REQUIRE(rename("first.tmp", "renamed.dat") == 0);
    write_bytes(first, 4);
    off_t start = 0;
    REQUIRE(sendfile(copy, first, &start, 7) == 7);
    REQUIRE(copy_file_range(first, &(off_t){0}, copy, NULL, 5, 0) == 5);
}

static long sleeps(void) {
    struct rusage usage;
    REQUIRE(getrusage(RUSAGE_SELF, &usage) == 0);
    return usage.ru_nvcsw;
}

static KEEP void touch_evicted(const char *path) {
    static char page[PAGE];
    int file = create(path);
    for (int i = 0; i < PAGES; i++) {
        REQUIRE(write(file, page, PAGE) == PAGE);
    }
    REQUIRE(fsync(file) == 0);
    volatile char *mapped = mmap(NULL, (size_t)PAGES * PAGE, PROT_READ, MAP_SHARED, file, 0);
    REQUIRE(mapped != MAP_FAILED && madvise((void *)mapped, (size_t)PAGES * PAGE, MADV_RANDOM) == 0);
    // A virtual disk can answer before the thread has gone to sleep, so it may take several passes.
    long slept = 0;
    while (slept < PAGES / 2) {
        REQUIRE(madvise((void *)mapped, (size_t)PAGES * PAGE, MADV_DONTNEED) == 0);
        REQUIRE(posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED) == 0);
        slept -= sleeps();
        for (long i = 0; i < PAGES; i++) {
            REQUIRE(mapped[i * PAGE] == 0); // major faults
        }
        slept += sleeps();
    }
    SAY("\"slept\": %ld", slept);
    unlink(path);
}

static int dawdle(void *unused) {
    usleep(300000);
    return 0;
}

static void spawn_slowly(void) {
    static _Alignas(16) char stack[1 << 16];
    REQUIRE(clone(dawdle, stack + sizeof(stack), CLONE_VFORK | SIGCHLD, NULL) > 0);
}

int main(int argc, char **argv) {
    REQUIRE(argc >= 2);
    SAY("\"mode\": \"%s\"", argv[1]);
    gate("start");
    if (strcmp(argv[1], "small") == 0) {
        write_bytes(create("small.log"), 2 * CALLS);
    } else if (strcmp(argv[1], "storm") == 0) {
        look_for_missing();
    } else if (strcmp(argv[1], "odd") == 0) {
        use_odd_files();
    } else if (strcmp(argv[1], "spawn") == 0) {
        spawn_slowly();
    } else if (strcmp(argv[1], "mapped") == 0) {
        touch_evicted(argv[2]);
    } else {
        write_bytes(create("killed.log"), 100);
        REQUIRE(raise(SIGKILL) == 0);
    }
    return 0;
}

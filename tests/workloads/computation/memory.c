// Programs whose page faults, sizes, callers and generated code are known. The argument names one.
#include <sys/mman.h>

#include "workload.h"

enum { PAGE = 4096, FEW_PAGES = 20000, MANY_PAGES = 60000 };

static volatile double sink;

KEEP static void touch(volatile char *memory, long pages) {
    for (long page = 0; page < pages; page++) {
        memory[page * PAGE] = 1;
    }
}

static char *reserve(long pages) {
    char *memory = mmap(NULL, pages * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(memory != MAP_FAILED && madvise(memory, pages * PAGE, MADV_NOHUGEPAGE) == 0);
    return memory;
}

// It is largest only just before it exits.
static void grow(void) {
    touch(reserve(FEW_PAGES), FEW_PAGES); // few faults
    sleep_ns(600 * MS);
    touch(reserve(MANY_PAGES), MANY_PAGES); // many faults
    sink = 1;
}

KEEP static void share_work(long long ns) {
#pragma omp parallel num_threads(2)
    BURN(ns);
    sink = 1;
}

KEEP static void predict(void) {
    share_work(100 * MS);
    sink = 2;
}

KEEP static void correct(void) {
    share_work(300 * MS); // the longer region
    sink = 3;
}

// Its test moves it to another CPU once it has touched its pages.
static void move_away(void) {
    char *memory = reserve(FEW_PAGES);
    touch(memory, FEW_PAGES);
    gate("moved");
    BURN(2000 * MS);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    if (strcmp(argv[1], "grow") == 0) {
        grow();
    } else if (strcmp(argv[1], "move") == 0) {
        move_away();
    } else {
        predict();
        correct();
    }
    return 0;
}

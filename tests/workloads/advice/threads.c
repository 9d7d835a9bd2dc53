// Programs without MPI that lose time for one reason each, and a neighbour for others.
#include <omp.h>

#include "remedy.h"

enum { SCRATCH_BYTES = 40 << 20, PAGE_BYTES = 4096 };

KERNEL(rebuild_tables)
KERNEL(update_table)

static void serial_code(void) {
    for (int step = 0; step < 60; step++) {
        if (!mended) {
            rebuild_tables(4000000);
        }
#pragma omp parallel num_threads(2)
        work(mended ? 14000000 : 12000000);
    }
}

static void lock(void) {
#pragma omp parallel for num_threads(2) schedule(static)
    for (int item = 0; item < 800; item++) {
        if (mended) {
            work(900000);
        } else {
#pragma omp critical
            work(900000);
        }
        update_table(100000);
    }
}

static void triangle(void) {
    omp_set_schedule(mended ? omp_sched_dynamic : omp_sched_static, mended);
    for (int step = 0; step < 20; step++) {
#pragma omp parallel for num_threads(2) schedule(runtime)
        for (long row = 0; row < 200; row++) {
            work(row * 2000);
        }
    }
}

KEEP static void fill_scratch(volatile char *scratch) {
    for (long at = 0; at < SCRATCH_BYTES; at += PAGE_BYTES) {
        scratch[at] = 1;
    }
}

// The remedy is a setting of the allocator.
static void churn(void) {
    for (int step = 0; step < 100; step++) {
        char *scratch = malloc(SCRATCH_BYTES);
        REQUIRE(scratch != NULL);
        fill_scratch(scratch);
        free(scratch);
        work(4000000);
    }
}

int main(int argc, char **argv) {
    read_arguments(argc, argv);
    long long started = now_ns();
    if (is("hog")) {
        SAY("\"ready\": %d", 1);
        SPIN(60000 * MS);
    } else if (is("serial_code")) {
        serial_code();
    } else if (is("lock")) {
        lock();
    } else {
        is("triangle") ? triangle() : churn();
    }
    say_time(started);
    return 0;
}

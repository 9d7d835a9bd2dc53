// Thread 0 of two is late for one reason, and thread 1 waits for it in one way.
#include <omp.h>
#include <stdatomic.h>

#include "planted.h"

static struct marks marks[2];
static long long delayed[2];
static atomic_int started;
static omp_lock_t locks[2];

static void await_start(int step) {
    while (atomic_load(&started) <= step) {
    }
}

static void share(int thread, int step) {
    if (is("omp_contention")) {
        omp_lock_t *lock = &locks[planted ? 0 : thread];
        if (thread == 0) {
            omp_set_lock(lock);
            atomic_store(&started, step + 1);
            planted ? rebuild_tables() : smooth();
            mark(&marks[0]);
        } else {
            await_start(step);
            mark(&marks[1]);
            omp_set_lock(lock);
        }
        omp_unset_lock(lock);
        if (!planted && thread == 0) {
            return;
        }
    } else if (is("omp_task_wait") && thread == 1) {
#pragma omp task
        {
            atomic_store(&started, step + 1);
            smooth();
            if (planted) {
                rebuild_tables();
            }
            mark(&marks[0]);
        }
        await_start(step);
        smooth();
        mark(&marks[1]);
#pragma omp taskwait
    }
    if (!is("omp_task_wait")) {
        smooth();
    }
    if (is("omp_barrier")) {
        if (planted && thread == 0) {
            rebuild_tables();
        }
        mark(&marks[thread]);
    }
}

int main(int argc, char **argv) {
    read_arguments(argc, argv);
    long long started_at = now_ns();
    omp_init_lock(&locks[0]);
    omp_init_lock(&locks[1]);
    for (int step = 0; step < STEPS; step++) {
        if (is("omp_idle")) {
            mark(&marks[1]);
            if (planted) {
                rebuild_tables();
            }
            mark(&marks[0]);
        }
#pragma omp parallel num_threads(2)
        {
            share(omp_get_thread_num(), step);
            if ((!planted || is("omp_idle")) && step == STEPS - 1) {
                delayed[omp_get_thread_num()] = delayed_ns();
            }
        }
    }
    SAY("\"started\": %lld, \"ended\": %lld", started_at, now_ns());
    SAY("\"delayed\": %lld", delayed[0] + delayed[1]);
    say_marks(0, &marks[0]);
    say_marks(1, &marks[1]);
    return 0;
}

// Makes and ends communicators, threads or processes: churn KIND COUNT MICROSECONDS_EACH.
// It keeps a steady pace, so that a short run has as many of them in each second as a long one.
#include <mpi.h>
#include <omp.h>
#include <pthread.h>
#include <sys/wait.h>

#include "../workload.h"

enum { BATCH = 10 };

static void use_communicator(void) {
    MPI_Comm copy;
    int rank, other;
    MPI_Comm_dup(MPI_COMM_WORLD, &copy);
    MPI_Comm_rank(copy, &rank);
    MPI_Sendrecv(&rank, 1, MPI_INT, 1 - rank, 0, &other, 1, MPI_INT, 1 - rank, 0, copy, MPI_STATUS_IGNORE);
    MPI_Comm_free(&copy);
}

static void *take_lock(void *unused) {
    omp_lock_t lock;
    omp_init_lock(&lock);
    omp_set_lock(&lock);
    omp_unset_lock(&lock);
    omp_destroy_lock(&lock);
    return unused;
}

static void run_thread(void) {
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, take_lock, NULL) == 0);
    REQUIRE(pthread_join(thread, NULL) == 0);
}

static void run_process(void) {
    pid_t child = fork();
    if (child == 0) {
        take_lock(NULL);
        _exit(0);
    }
    REQUIRE(child > 0 && waitpid(child, NULL, 0) == child);
}

// Calls `step` `count` times, once in each `period_ns` on average.
static void repeat(void (*step)(void), int count, long long period_ns) {
    for (int done = 0; done < count; done += BATCH) {
        long long due = now_ns() + BATCH * period_ns;
        for (int i = 0; i < BATCH; i++) {
            step();
        }
        long long left = due - now_ns();
        sleep_ns(left > 0 ? left : 0);
    }
}

int main(int argc, char **argv) {
    REQUIRE(argc == 4);
    int count = atoi(argv[2]);
    long long period_ns = atoll(argv[3]) * 1000;
    if (strcmp(argv[1], "communicators") == 0) {
        MPI_Init(&argc, &argv);
        repeat(use_communicator, count, period_ns);
        gate("end");
        MPI_Finalize();
    } else {
        repeat(strcmp(argv[1], "threads") == 0 ? run_thread : run_process, count, period_ns);
        gate("end");
    }
    return 0;
}

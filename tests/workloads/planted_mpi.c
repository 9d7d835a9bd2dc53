// Rank 0 is late for one reason, and the others meet it in one way.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier)
#endif
#include <mpi.h>
#include <pthread.h>
#include <sched.h>

#include "planted.h"

static int requests[2], replies[2];

static void pin(int index) {
    cpu_set_t cpus;
    REQUIRE(sched_getaffinity(0, sizeof cpus, &cpus) == 0);
    int cpu = -1;
    for (int left = index % CPU_COUNT(&cpus); left >= 0; left -= CPU_ISSET(cpu, &cpus) ? 1 : 0) {
        cpu++;
    }
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    REQUIRE(sched_setaffinity(0, sizeof cpus, &cpus) == 0);
}

// Stands for a slow file server.
static void *serve(void *unused) {
    for (char byte = 0; read(requests[0], &byte, 1) == 1;) {
        sleep_ns(25 * MS);
        REQUIRE(write(replies[1], &byte, 1) == 1);
    }
    return unused;
}

KEEP static void load_input(void) {
    char byte = 0;
    REQUIRE(write(requests[1], &byte, 1) == 1 && read(replies[0], &byte, 1) == 1);
}

static void meet(int rank, int size) {
    int in = 0, out = 1;
    MPI_Comm world = MPI_COMM_WORLD;
    if (is("late_sender") || is("wrong_order") || is("chain")) {
        if (rank > 0) {
            MPI_Recv(&in, 1, MPI_INT, rank - 1, 0, world, MPI_STATUS_IGNORE);
        }
        if (rank + 1 < size) {
            MPI_Send(&out, 1, MPI_INT, rank + 1, 0, world);
        }
    } else if (is("late_receiver") && rank == 0) {
        MPI_Recv(&in, 1, MPI_INT, 1, 0, world, MPI_STATUS_IGNORE);
    } else if (is("late_receiver")) {
        MPI_Ssend(&out, 1, MPI_INT, 0, 0, world);
    } else if (is("early_reduce")) {
        MPI_Reduce(&out, &in, 1, MPI_INT, MPI_SUM, 1, world);
    } else if (is("late_broadcast")) {
        MPI_Bcast(&out, 1, MPI_INT, 0, world);
    } else if (is("wait_at_nxn")) {
        MPI_Allreduce(&out, &in, 1, MPI_INT, MPI_SUM, world);
    } else if (is("early_scan")) {
        MPI_Scan(&out, &in, 1, MPI_INT, MPI_SUM, world);
    } else if (!is("wait_at_finalize")) {
        MPI_Barrier(world);
    }
}

// "hog" and "daemon" are the other processes that some tests need on the CPU of rank 0.
static void disturb(void) {
    pin(0);
    SAY("\"ready\": %d", 1);
    for (long long next = now_ns(), end = next + 60000 * MS; next < end; next += 20 * MS) {
        struct timespec beat = {next / (1000 * MS), next % (1000 * MS)};
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &beat, NULL);
        is("hog") ? SPIN(20 * MS) : BURN(2 * MS);
    }
}

int main(int argc, char **argv) {
    read_arguments(argc, argv);
    if (is("hog") || is("daemon")) {
        disturb();
        return 0;
    }
    int rank = 0, size = 0, early = 0;
    MPI_Init(&argc, &argv);
    long long delayed_before = delayed_ns();
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    pthread_t server;
    REQUIRE(pipe(requests) == 0 && pipe(replies) == 0 && pthread_create(&server, NULL, serve, NULL) == 0);
    pin(rank > 0);
    struct marks marks = {0};
    for (int step = 0; step < STEPS; step++) {
        if (is("wrong_order") && rank == 0) {
            MPI_Send(&early, 1, MPI_INT, 1, 1, MPI_COMM_WORLD);
        }
        // The middle of a chain only passes messages on.
        if (rank == 0 || rank == size - 1) {
            is("shared") ? rebuild_tables() : smooth();
        }
        if (planted && rank == 0 && !is("shared")) {
            is("io") ? load_input() : is("sleep") ? sleep_ns(25 * MS) : rebuild_tables();
        }
        if (!is("wait_at_finalize") || step == STEPS - 1) {
            mark(&marks);
        }
        meet(rank, size);
        if (is("wrong_order") && rank == 1) {
            MPI_Recv(&early, 1, MPI_INT, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
    }
    MPI_Finalize();
    SAY("\"delayed\": %lld", delayed_ns() - delayed_before);
    say_marks(rank, &marks);
    return 0;
}

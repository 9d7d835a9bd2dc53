// Times a step of six calls, with sizes and tags that change: halo STEPS MICROSECONDS.
// Its computation is paced by the clock, so the run time follows only what is taken from it.
#include <mpi.h>

#include "../workload.h"

enum { CELLS = 64, CALLS_A_STEP = 6, DETOUR_NS = 400 };

// Computes for `ns`. A longer gap between two readings of the clock is time that the thread did not have.
static void compute(long long ns) {
    for (long long last = ns > 0 ? now_ns() : 0; ns > 0;) {
        long long time = now_ns();
        ns -= time - last > DETOUR_NS ? 0 : time - last;
        last = time;
    }
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    long long steps = strtoll(argv[1], NULL, 10);
    long long pace_ns = strtoll(argv[2], NULL, 10) * 1000;
    static double halos[4][CELLS];
    double residual = 1;
    double sum = 0;
    int rank = 0;
    int size = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int left = (rank + size - 1) % size;
    int right = (rank + 1) % size;
    MPI_Barrier(MPI_COMM_WORLD);
    long long start = now_ns();
    for (long long step = 0; step < steps; step++) {
        int cells = 1 + (int)(step * 7 % 61);
        int tag = 2 * (int)(step % 1000);
        MPI_Request requests[4];
        MPI_Irecv(halos[0], CELLS, MPI_DOUBLE, right, tag, MPI_COMM_WORLD, &requests[0]);
        MPI_Irecv(halos[1], CELLS, MPI_DOUBLE, left, tag + 1, MPI_COMM_WORLD, &requests[1]);
        MPI_Isend(halos[2], cells, MPI_DOUBLE, left, tag, MPI_COMM_WORLD, &requests[2]);
        MPI_Isend(halos[3], cells, MPI_DOUBLE, right, tag + 1, MPI_COMM_WORLD, &requests[3]);
        compute(pace_ns);
        MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
        MPI_Allreduce(&residual, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
    if (rank == 0) {
        SAY("\"ns\": %f", (double)(now_ns() - start) / (double)(steps * CALLS_A_STEP));
    }
    MPI_Finalize();
    return 0;
}

// MPI jobs that lose time for one reason each.
#include <mpi.h>

#include "remedy.h"

enum { HALO = 8192, BLOCK = 1 << 15, VALUES = 2000 };

static int rank, size;
static double out[BLOCK], in[BLOCK];

// Its receive is already posted first, so only the work can be mended.
static void imbalance(void) {
    for (int step = 0; step < 40; step++) {
        MPI_Request request;
        work(mended ? 10000000 : rank == 0 ? 15000000 : 5000000);
        MPI_Irecv(in, HALO, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, &request);
        MPI_Send(out, HALO, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
}

// Both ranks have the same work, which rank 0 cannot start until rank 1 has done its own.
static void late_receive(void) {
    for (int step = 0; step < 40; step++) {
        MPI_Request request;
        if (rank == 1) {
            work(8000000);
            MPI_Recv(in, BLOCK, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        } else if (mended) {
            MPI_Isend(out, BLOCK, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD, &request);
            work(8000000);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        } else {
            MPI_Send(out, BLOCK, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD);
            work(8000000);
        }
        MPI_Barrier(MPI_COMM_WORLD);
    }
}

static void small_messages(void) {
    int each = mended ? VALUES : 1;
    for (int step = 0; step < 1000; step++) {
        work(200000);
        for (int sender = 0; sender < 2; sender++) {
            for (int at = 0; at < VALUES; at += each) {
                if (rank == sender) {
                    MPI_Send(&out[at], each, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD);
                } else {
                    MPI_Recv(&in[at], each, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
                }
            }
        }
    }
}

// Nothing is wrong with it but where it runs.
static void steps(int count) {
    for (int step = 0; step < count; step++) {
        work(8000000 / size);
        MPI_Allreduce(out, in, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
}

static void regions(void) {
    for (int step = 0; step < 1000; step++) {
#pragma omp parallel num_threads(2)
        work(400000);
    }
}

int main(int argc, char **argv) {
    read_arguments(argc, argv);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    long long started = now_ns();
    if (is("imbalance")) {
        imbalance();
    } else if (is("late_receive")) {
        late_receive();
    } else if (is("small_messages")) {
        small_messages();
    } else if (is("regions")) {
        regions();
    } else {
        // What ranks lose by sharing a CPU depends on where the time slices fall, and takes long to even out.
        steps(is("oversubscription") ? 400 : 100);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        say_time(started);
    }
    MPI_Finalize();
    return 0;
}

// An MPI job that works for a while, and then goes wrong in the way that its argument names.
#include <mpi.h>

#include "remedy.h"

static volatile int *volatile nowhere;

KEEP static void update_halo(void) {
    *nowhere = 1; // NOLINT(clang-analyzer-core.NullDereference): the crash
}

int main(int argc, char **argv) {
    read_arguments(argc, argv);
    int rank = 0, value = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < 15; step++) {
        SPIN(10 * MS);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    SAY("\"gate\": \"%s\"", "wrong");
    if (is("deadlock")) {
        MPI_Recv(&value, 1, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); // the deadlock
    } else if (is("poll") && rank == 1) {
        MPI_Request request;
        MPI_Irecv(&value, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, &request);
        for (int done = 0; !done;) {
            MPI_Test(&request, &done, MPI_STATUS_IGNORE); // NOLINT(clang-analyzer-optin.mpi.MPI-Checker)
        }
    } else if (is("crash") && rank == 1) {
        update_halo();
    } else if (is("mpi_abort") && rank == 1) {
        MPI_Abort(MPI_COMM_WORLD, 3); // the call of MPI_Abort
    } else if (is("abort") && rank == 1) {
        abort(); // the call of abort
    } else if (is("exit") && rank == 1) {
        exit(7);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    return 0;
}

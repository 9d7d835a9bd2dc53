// Rank 0 sends rank 1 ten messages, each late. With an argument, the program uses only a duplicate of the
// world.
#include <mpi.h>

#include "recording/account.h"

int main(int argc, char **argv) {
    double data[100] = {0};
    int rank = 0;
    MPI_Comm comm = MPI_COMM_WORLD;
    CALL(MPI_Init, &argc, &argv);
    if (argc > 1) {
        CALL(MPI_Comm_dup, MPI_COMM_WORLD, &comm);
    }
    CALL(MPI_Comm_rank, comm, &rank);
    for (int round = 0; round < 10; round++) {
        if (rank == 0) {
            sleep_ns(10 * MS);
            CALL(MPI_Send, data, 100, MPI_DOUBLE, 1, 0, comm);
            sent(1, sizeof data);
        } else {
            CALL(MPI_Recv, data, 100, MPI_DOUBLE, 0, 0, comm, MPI_STATUS_IGNORE);
        }
    }
    count_call("MPI_Finalize");
    MPI_Finalize();
    say_account(rank);
    return 0;
}

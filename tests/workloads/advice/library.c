// A library that communicates for its caller, and with CALLER that caller.
#include <mpi.h>

#include "workload.h"

int write_dataset(void);

#ifdef CALLER
int main(int argc, char **argv) {
    int rank = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    sleep_ns(200 * MS * rank);
    REQUIRE(write_dataset()); // the user's call
    MPI_Finalize();
    return 0;
}
#else
int write_dataset(void) {
    return MPI_Barrier(MPI_COMM_WORLD) == MPI_SUCCESS;
}
#endif

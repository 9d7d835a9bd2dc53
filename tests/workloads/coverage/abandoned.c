// Requests that are freed before they end: a receive, and a send to itself that each rank has tried to
// cancel.
#include <mpi.h>

int main(int argc, char **argv) {
    static int data[2];
    int rank = 0;
    MPI_Request request;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Irecv(&data[0], 1, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD, &request);
    MPI_Request_free(&request);
    MPI_Ssend(&data[1], 1, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD);

    MPI_Issend(data, 0, MPI_INT, 0, 1, MPI_COMM_SELF, &request);
    MPI_Cancel(&request);
    MPI_Request_free(&request);
    // This takes the message if it was too late to cancel that.
    MPI_Irecv(data, 0, MPI_INT, 0, 1, MPI_COMM_SELF, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    return 0;
}

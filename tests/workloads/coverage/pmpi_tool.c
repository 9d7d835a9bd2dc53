// A PMPI tool. It counts the job's sends and receives, and makes MPI calls of its own.
#include <mpi.h>

#include "workload.h"

static int transfers;

// The compiler turns this one's call into a jump.
int MPI_Send(const void *buf, int count, MPI_Datatype datatype, int dest, int tag, MPI_Comm comm) {
    transfers++;
    return PMPI_Send(buf, count, datatype, dest, tag, comm);
}

int MPI_Recv(void *buf, int count, MPI_Datatype datatype, int source, int tag, MPI_Comm comm,
             MPI_Status *status) {
    MPI_Status own;
    int size = 0;
    transfers++;
    int result =
        PMPI_Recv(buf, count, datatype, source, tag, comm, status == MPI_STATUS_IGNORE ? &own : status);
    PMPI_Type_size(datatype, &size);
    return result;
}

int MPI_Init(int *argc, char ***argv) {
    return PMPI_Init(argc, argv);
}

int MPI_Finalize(void) {
    int all = 0;
    PMPI_Allreduce(&transfers, &all, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    SAY("\"tool\": \"pmpi\", \"transfers\": %d", all);
    return PMPI_Finalize();
}

// A tool that replaces Fortran's MPI_Send by another kind of send.
#include <mpi.h>

void mpi_send_(void *data, const MPI_Fint *count, const MPI_Fint *type, const MPI_Fint *to,
               const MPI_Fint *tag, const MPI_Fint *comm, MPI_Fint *error) {
    *error = PMPI_Ssend(data, *count, PMPI_Type_f2c(*type), *to, *tag, PMPI_Comm_f2c(*comm));
}

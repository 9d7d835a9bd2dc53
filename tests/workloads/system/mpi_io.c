// Each rank writes its blocks of one file through MPI-IO, and reads one of them back.
#include <mpi.h>

#include "../workload.h"

enum { BLOCK = 100000, BLOCKS = 5 };

int main(int argc, char **argv) {
    static char block[BLOCK];
    int rank, size;
    MPI_File file;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int mode = MPI_MODE_CREATE | MPI_MODE_RDWR;
    REQUIRE(MPI_File_open(MPI_COMM_WORLD, "field.dat", mode, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    for (MPI_Offset i = 0; i < BLOCKS; i++) {
        MPI_File_write_at_all(file, (i * size + rank) * BLOCK, block, BLOCK, MPI_CHAR, MPI_STATUS_IGNORE);
    }
    MPI_File_read_at(file, (MPI_Offset)rank * BLOCK, block, BLOCK, MPI_CHAR, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
    MPI_Finalize();
    return 0;
}

! One message, from a program that is built with 8-byte integers.
program ilp64
  implicit none
  include 'mpif.h'
  integer :: error, rank, value = 0
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  if (rank == 0) call MPI_Send(value, 1, MPI_INTEGER8, 1, 0, MPI_COMM_WORLD, error)
  if (rank == 1) call MPI_Recv(value, 1, MPI_INTEGER8, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error)
  call MPI_Finalize(error)
end program

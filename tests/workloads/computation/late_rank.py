"""Rank 1 alone runs a slow loop, so rank 0 waits in the first of two calls of one mpi4py function."""

from mpi4py import MPI


def slow_python_loop() -> None:
    total = 0
    for i in range(300_000):
        total += i * i * i * i  # the slow line


for _ in range(30):
    if MPI.COMM_WORLD.rank == 1:
        slow_python_loop()
    MPI.COMM_WORLD.Barrier()  # the late call
    MPI.COMM_WORLD.Barrier()

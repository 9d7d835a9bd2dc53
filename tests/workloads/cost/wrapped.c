// Calls MPI through a wrapper, from three callers with frames of one size. Only the call from `solve` waits.
#include <mpi.h>

#include "../workload.h"

static volatile int calls;
static int rank;

static KEEP void synchronise(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    calls = calls + 1;
}

static KEEP void set_up(void) {
    synchronise();
    calls = calls + 2;
}

static KEEP void solve(void) {
    sleep_ns(rank == 0 ? 0 : 100 * MS);
    synchronise();
    calls = calls + 3;
}

static KEEP void write_out(void) {
    synchronise();
    calls = calls + 4;
}

int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < 3; step++) {
        set_up();
        solve();
        write_out();
    }
    MPI_Finalize();
    return 0;
}

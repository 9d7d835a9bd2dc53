// A library through which Python makes one call of each API, and is called back.
#include <mpi.h>

#include "opencl/device.h"

static cl_command_queue queue;
static volatile int calls;

void start(void) {
    int provided = 0;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided);
    open_device();
    queue = clCreateCommandQueueWithProperties(context, device, NULL, NULL);
    gate("start");
}

void use_apis(void) {
    MPI_Barrier(MPI_COMM_WORLD);
#pragma omp parallel num_threads(1)
    calls++;
    REQUIRE(clFinish(queue) == CL_SUCCESS);
}

void call_back(void (*function)(void)) {
    function();
    calls++;
}

void finish(void) {
    MPI_Finalize();
}

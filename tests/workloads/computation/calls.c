// A library through which Python makes one call of each API, and is called back.
#include <CL/cl.h>
#include <mpi.h>

#include "workload.h"

static cl_command_queue queue;
static volatile int calls;

void start(void) {
    int provided = 0;
    cl_platform_id platform = NULL;
    cl_device_id device = NULL;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided);
    REQUIRE(clGetPlatformIDs(1, &platform, NULL) == CL_SUCCESS);
    REQUIRE(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL) == CL_SUCCESS);
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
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

// Two ranks run a kernel and meet. Rank 0 also runs a slow one.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <mpi.h>

#include "planted.h"

static const char *source = "void count(global volatile uint *x, int n) { while (n--) *x = *x * 3 + 1; }\n"
                            "kernel void quick(global uint *x) { count(x, 100000); }\n"
                            "kernel void crawl(global uint *x) { count(x, 40000000); }\n";

int main(int argc, char **argv) {
    read_arguments(argc, argv);
    cl_platform_id platform = NULL;
    cl_device_id device = NULL;
    REQUIRE(clGetPlatformIDs(1, &platform, NULL) == CL_SUCCESS);
    REQUIRE(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL) == CL_SUCCESS);
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    cl_command_queue queue = clCreateCommandQueueWithProperties(context, device, NULL, NULL);
    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    REQUIRE(clBuildProgram(program, 1, &device, NULL, NULL, NULL) == CL_SUCCESS);
    cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, sizeof(cl_uint), NULL, NULL);
    cl_kernel kernels[2] = {clCreateKernel(program, "quick", NULL), clCreateKernel(program, "crawl", NULL)};
    size_t one = 1;
    // PoCL compiles a kernel at its first launch.
    for (int i = 0; i < 2; i++) {
        REQUIRE(clSetKernelArg(kernels[i], 0, sizeof(cl_mem), &buffer) == CL_SUCCESS);
        REQUIRE(clEnqueueNDRangeKernel(queue, kernels[i], 1, NULL, &one, &one, 0, NULL, NULL) == CL_SUCCESS);
    }
    REQUIRE(clFinish(queue) == CL_SUCCESS);
    int rank = 0;
    MPI_Init(&argc, &argv);
    long long delayed_before = delayed_ns();
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    struct marks marks = {0};
    for (int step = 0; step < STEPS; step++) {
        cl_kernel kernel = kernels[!planted || rank == 0];
        REQUIRE(clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &one, &one, 0, NULL, NULL) == CL_SUCCESS);
        REQUIRE(clFinish(queue) == CL_SUCCESS);
        mark(&marks);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_Finalize();
    SAY("\"delayed\": %lld", delayed_ns() - delayed_before);
    say_marks(rank, &marks);
    return 0;
}

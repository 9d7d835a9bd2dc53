// What the OpenCL workloads share: the first device, and a program of a few kernels.
#pragma once

#define CL_USE_DEPRECATED_OPENCL_1_1_APIS
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <CL/cl.h>

#include "workload.h"

#define OK(call) REQUIRE((call) == CL_SUCCESS)
#define SYCL_KERNEL "_ZTSZZ4mainENKUlRN4sycl3_V17handlerEE_clES2_E10vector_add"

static cl_device_id device;
static cl_context context;
static cl_program program;

static inline void open_device(void) {
    cl_platform_id platform;
    OK(clGetPlatformIDs(1, &platform, NULL));
    OK(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    REQUIRE(context != NULL);
}

static inline void build_program(void) {
    const char *source = "#define KERNEL(name) kernel void name(global float *x, int n) {"
                         "  float y = x[0]; for (int i = 0; i < n; i++) y = y * 0.5f + 1.0f; x[0] = y; }\n"
                         "KERNEL(first) KERNEL(second) KERNEL(" SYCL_KERNEL ")";
    program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    OK(clBuildProgram(program, 0, NULL, NULL, NULL, NULL));
}

static inline cl_command_queue new_queue(cl_command_queue_properties flags) {
    cl_command_queue queue = clCreateCommandQueue(context, device, flags, NULL);
    REQUIRE(queue != NULL);
    return queue;
}

static inline cl_mem new_buffer(cl_mem_flags flags, size_t size) {
    cl_mem buffer = clCreateBuffer(context, flags, size, NULL, NULL);
    REQUIRE(buffer != NULL);
    return buffer;
}

// A kernel whose every work-item loops `rounds` times.
static inline cl_kernel new_kernel(const char *name, cl_mem buffer, int rounds) {
    cl_kernel kernel = clCreateKernel(program, name, NULL);
    OK(clSetKernelArg(kernel, 0, sizeof buffer, &buffer));
    OK(clSetKernelArg(kernel, 1, sizeof rounds, &rounds));
    return kernel;
}

static inline void launch(cl_command_queue queue, cl_kernel kernel, cl_event *event) {
    const size_t global[] = {4, 2};
    const size_t local[] = {2, 1};
    OK(clEnqueueNDRangeKernel(queue, kernel, 2, NULL, global, local, 0, NULL, event));
}

static inline void nap_on_device(void *ns) {
    sleep_ns(*(long long *)ns);
}

// A kernel that takes `ns` however busy the machine is, as one on a real device would.
static inline void launch_nap(cl_command_queue queue, long long ns, const cl_event *after, cl_event *event) {
    OK(clEnqueueNativeKernel(queue, nap_on_device, &ns, sizeof ns, 0, NULL, NULL, after != NULL, after,
                             event));
}

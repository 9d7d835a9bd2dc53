// A host that stands still in each transfer, and then does work that does not need it.
#include "opencl/device.h"
#include "remedy.h"

enum { BYTES = 64 << 20 };

int main(int argc, char **argv) {
    read_arguments(argc, argv);
    open_device();
    cl_command_queue queue = clCreateCommandQueueWithProperties(context, device, NULL, NULL);
    char *data = malloc(BYTES);
    REQUIRE(data != NULL);
    memset(data, 1, BYTES);
    cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE | CL_MEM_COPY_HOST_PTR, BYTES, data, NULL);
    long long started = now_ns();
    for (int step = 0; step < 100; step++) {
        REQUIRE(clEnqueueWriteBuffer(queue, buffer, !mended, 0, BYTES, data, 0, NULL, NULL) == CL_SUCCESS);
        REQUIRE(clFlush(queue) == CL_SUCCESS);
        work(6000000);
        REQUIRE(clFinish(queue) == CL_SUCCESS);
    }
    say_time(started);
    free(data);
    return 0;
}

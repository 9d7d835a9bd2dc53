// Ten steps of a blocking write, a kernel and a blocking read.
#include "opencl/device.h"

int main(void) {
    static float data[1024];
    open_device();
    build_program();
    cl_command_queue queue = new_queue(0);
    cl_mem buffer = new_buffer(CL_MEM_READ_WRITE, sizeof data);
    cl_kernel kernel = new_kernel("first", buffer, 2000000);
    gate("start");
    for (int step = 0; step < 10; step++) {
        OK(clEnqueueWriteBuffer(queue, buffer, CL_TRUE, 0, sizeof data, data, 0, NULL, NULL));
        launch(queue, kernel, NULL);
        OK(clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, sizeof data, data, 0, NULL, NULL));
    }
    SAY("\"steps\": %d", 10);
    return 0;
}

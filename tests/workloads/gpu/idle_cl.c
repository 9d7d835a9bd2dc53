// Leaves an OpenCL device idle while the host prepares each kernel's input.
#include "opencl/device.h"

KEEP static void prepare_input(void) {
    for (long long end = now_ns() + 20 * MS; now_ns() < end;) {
        for (volatile int i = 0; i < 20000; i = i + 1) {
        }
    }
}

int main(void) {
    open_device();
    cl_command_queue queue = new_queue(0);
    long long preparing = 0;
    for (int step = 0; step < 30; step++) {
        long long began = now_ns();
        prepare_input();
        preparing += step > 0 ? now_ns() - began : 0;
        launch_nap(queue, 5 * MS, NULL, NULL);
        OK(clFinish(queue));
    }
    SAY("\"preparing\": %lld", preparing);
    return 0;
}

// Uses OpenCL in the ways that confuse tracers. Its argument chooses one.
#include <pthread.h>

#include "device.h"

#define THREADS 4

// Queues, kernels and events that follow one another at the same few addresses.
static void reuse(void) {
    build_program();
    cl_mem buffer = new_buffer(CL_MEM_READ_WRITE, 64);
    cl_kernel seen[30];
    int reused = 0;
    for (int i = 0; i < 30; i++) {
        cl_command_queue queue = new_queue(0);
        cl_event event;
        seen[i] = new_kernel(i % 3 == 0 ? "first" : "second", buffer, 1);
        for (int j = 0; j < i; j++) {
            reused |= seen[j] == seen[i] && (i % 3 == 0) != (j % 3 == 0);
        }
        launch(queue, seen[i], &event);
        OK(clWaitForEvents(1, &event));
        sleep_ns(MS);
        OK(clReleaseEvent(event));
        OK(clReleaseKernel(seen[i]));
        OK(clReleaseCommandQueue(queue));
    }
    SAY("\"reused\": %d", reused);
}

// Two kernels at once on one queue, and a third that waits for the first.
static void overlap(void) {
    cl_command_queue queue = new_queue(CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE);
    cl_event first;
    launch_nap(queue, 100 * MS, NULL, &first);
    launch_nap(queue, 150 * MS, NULL, NULL);
    launch_nap(queue, 10 * MS, &first, NULL);
    OK(clFinish(queue));
}

static void *enqueue_many(void *queue) {
    for (int i = 1; i <= 500; i++) {
        OK(clEnqueueMarkerWithWaitList(queue, 0, NULL, NULL));
        if (i % 100 == 0) {
            OK(clFinish(queue));
        }
    }
    return NULL;
}

static void threads(void) {
    cl_command_queue queues[] = {new_queue(0), new_queue(0)};
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        REQUIRE(pthread_create(&threads[i], NULL, enqueue_many, queues[i % 2]) == 0);
    }
    for (int i = 0; i < THREADS; i++) {
        REQUIRE(pthread_join(threads[i], NULL) == 0);
    }
}

// A kernel that the program never waits for.
static void abandon(void) {
    cl_command_queue queue = new_queue(0);
    launch_nap(queue, MS, NULL, NULL);
    OK(clFlush(queue));
    sleep_ns(200 * MS);
}

// A kernel with the kind of name that a SYCL compiler gives.
static void mangled(void) {
    build_program();
    cl_command_queue queue = new_queue(0);
    launch(queue, new_kernel(SYCL_KERNEL, new_buffer(CL_MEM_READ_WRITE, 64), 1), NULL);
    OK(clFinish(queue));
}

int main(int argc, char **argv) {
    const char *const names[] = {"reuse", "overlap", "threads", "abandon", "mangled"};
    void (*const ways[])(void) = {reuse, overlap, threads, abandon, mangled};
    open_device();
    gate("start");
    for (int i = 0; i < 5; i++) {
        if (argc > 1 && strcmp(argv[1], names[i]) == 0) {
            ways[i]();
            gate("end");
            return 0;
        }
    }
    return 2;
}

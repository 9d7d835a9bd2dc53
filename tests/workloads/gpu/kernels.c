// Uses CUDA's driver as its argument says. The kernels are PTX, so it needs no CUDA compiler.
#include <cuda.h>

#include "workload.h"

#define OK(call) REQUIRE((call) == CUDA_SUCCESS)
#define COPY_BYTES (4 << 20)

// A kernel that spins for as many nanoseconds as it is given.
#define KERNEL(name)                                                                                         \
    ".visible .entry " name "(.param .u64 ns) {\n.reg .u64 end, now;\n.reg .pred early;\n"                   \
    "ld.param.u64 end, [ns];\nmov.u64 now, %globaltimer;\nadd.u64 end, end, now;\n"                          \
    "again:\nmov.u64 now, %globaltimer;\nsetp.lt.u64 early, now, end;\n@early bra again;\nret;\n}\n"

static const char ptx[] = ".version 7.0\n.target sm_75\n.address_size 64\n" KERNEL("first") KERNEL("second");
static CUfunction first, second;
static CUstream stream, other_stream;

static void launch(CUfunction kernel, long long ns, CUstream on) {
    void *parameters[] = {&ns};
    OK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, on, parameters, NULL));
}

static void launch_and_wait(int count, long long ns) {
    for (int i = 0; i < count; i++) {
        launch(first, ns, stream);
        OK(cuStreamSynchronize(stream));
    }
}

// Fifty kernels between two events, one that awaits them on another stream, and a copy each way.
KEEP static void timed(void) {
    static char host[COPY_BYTES];
    CUdeviceptr memory;
    CUevent start;
    CUevent end;
    float ms;
    OK(cuMemAlloc(&memory, COPY_BYTES));
    OK(cuEventCreate(&start, 0));
    OK(cuEventCreate(&end, 0));
    OK(cuMemcpyHtoD(memory, host, COPY_BYTES));
    // The others queue behind this one, so there is no gap between the events.
    launch(second, 50 * MS, stream);
    OK(cuEventRecord(start, stream));
    for (int i = 0; i < 50; i++) {
        launch(first, 4 * MS, stream);
    }
    OK(cuEventRecord(end, stream));
    OK(cuStreamWaitEvent(other_stream, end, 0));
    launch(second, 10 * MS, other_stream);
    long long began = now_ns();
    OK(cuEventSynchronize(end));
    OK(cuStreamSynchronize(other_stream));
    long long waited = now_ns() - began;
    OK(cuMemcpyDtoH(host, memory, COPY_BYTES));
    OK(cuEventElapsedTime(&ms, start, end));
    SAY("\"events_ns\": %.0f, \"waited\": %lld", ms * 1e6, waited);
}

KEEP static void graphs(void) {
    CUgraph graph;
    CUgraphExec executable;
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    launch(first, MS, stream);
    launch(first, MS, stream);
    launch(second, MS, stream);
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    for (int i = 0; i < 10; i++) {
        OK(cuGraphLaunch(executable, stream));
    }
    OK(cuStreamSynchronize(stream));
}

KEEP static void launches(void) {
    const int count = 100000;
    launch_and_wait(1, 0);
    long long began = now_ns();
    for (int i = 0; i < count; i++) {
        launch(second, 0, stream);
    }
    OK(cuStreamSynchronize(stream));
    SAY("\"launch_ns\": %lld", (now_ns() - began) / count);
}

KEEP static void until_told(void) {
    launch_and_wait(1, MS);
    SAY("\"gate\": \"%s\"", "end");
    while (access("end.gate", F_OK) != 0) {
        launch_and_wait(1, 2 * MS);
    }
}

#ifdef CLAIMS_CUPTI
#include <cupti.h>

static int own_callbacks;

static void count_call(void *user, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data) {
    own_callbacks++;
}

// Becomes a profiler of its own halfway.
KEEP static void special(void) {
    CUpti_SubscriberHandle subscriber;
    launch_and_wait(20, MS);
    REQUIRE(cuptiSubscribe(&subscriber, count_call, NULL) == CUPTI_SUCCESS);
    cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel);
    launch_and_wait(30, MS);
    SAY("\"own_callbacks\": %d", own_callbacks);
}
#elif defined(USES_NCCL)
int ncclAllReduce(const void *from, void *to, size_t count, int type, int operation, void *comm,
                  CUstream stream);

KEEP static void load_batch(void) {
    SPIN(20 * MS);
}

// Rank 1 comes late to each all-reduce of 1,000 floats.
KEEP static void special(void) {
    const char *rank = getenv("RANK");
    long long waited = 0;
    for (int step = 0; step < 30; step++) {
        if (rank != NULL && atoi(rank) == 1) {
            load_batch();
        }
        long long began = now_ns();
        ncclAllReduce(NULL, NULL, 1000, 7, 0, NULL, NULL);
        waited += now_ns() - began;
        OK(cuStreamSynchronize(NULL));
    }
    SAY("\"waited\": %lld", waited);
}
#else
static void special(void) {
    REQUIRE(!"a known mode");
}
#endif

int main(int count, char **arguments) {
    CUcontext context;
    CUmodule module;
    REQUIRE(count == 2);
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuModuleLoadData(&module, ptx));
    OK(cuModuleGetFunction(&first, module, "first"));
    OK(cuModuleGetFunction(&second, module, "second"));
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    OK(cuStreamCreate(&other_stream, CU_STREAM_NON_BLOCKING));
    if (strcmp(arguments[1], "timed") == 0) {
        timed();
    } else if (strcmp(arguments[1], "graphs") == 0) {
        graphs();
    } else if (strcmp(arguments[1], "launches") == 0) {
        launches();
    } else if (strcmp(arguments[1], "steps") == 0) {
        launch_and_wait(200, 5 * MS);
    } else if (strcmp(arguments[1], "endless") == 0) {
        until_told();
    } else {
        special();
    }
    return 0;
}

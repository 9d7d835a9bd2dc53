// A double of CUDA's driver. A kernel's first parameter is how many nanoseconds it takes.
#include <dlfcn.h>

#include "double.h"

#define LATENCY_NS 5000
#define BYTES_A_NS 10

struct CUstream_st {
    uint32_t id;
    long long busy_until;
    CUgraph capture;
};

struct CUevent_st {
    uint32_t id;
    long long time;
};

struct CUgraph_st {
    int count;
    struct activity nodes[8];
};

struct tool double_tool;
static struct CUstream_st streams[4] = {{.id = 7}};
static uint32_t stream_count = 1, event_count, correlation;

static void tell(CUpti_CallbackId id, CUpti_ApiCallbackSite site) {
    correlation += site == CUPTI_API_ENTER;
    if (double_tool.call != NULL) {
        double_tool.call(id, site, correlation);
    }
}

#define ENTER(function) tell(CUPTI_DRIVER_TRACE_CBID_##function, CUPTI_API_ENTER)
#define LEAVE(function) (tell(CUPTI_DRIVER_TRACE_CBID_##function, CUPTI_API_EXIT), CUDA_SUCCESS)

static CUstream or_default(CUstream stream) {
    return stream != NULL ? stream : streams;
}

static long long later(long long one, long long other) {
    return one > other ? one : other;
}

static void wait_until(long long time) {
    sleep_ns(later(time - now_ns(), 0));
}

static void note(struct activity activity, CUstream stream) {
    activity.correlation = correlation;
    activity.stream = or_default(stream)->id;
    if (double_tool.activity != NULL) {
        double_tool.activity(&activity);
    }
}

// `command` comes with its length in `end`.
static void enqueue(struct activity command, CUstream stream) {
    stream = or_default(stream);
    if (stream->capture != NULL) {
        stream->capture->nodes[stream->capture->count++] = command;
        return;
    }
    command.start = later(now_ns() + LATENCY_NS, stream->busy_until);
    command.end += command.start;
    stream->busy_until = command.end;
    note(command, stream);
}

static void note_wait(int type, CUstream stream, CUevent event) {
    uint32_t id = event != NULL ? event->id : 0;
    note((struct activity){.kind = CUPTI_ACTIVITY_KIND_SYNCHRONIZATION, .type = type, .event = id}, stream);
}

static void copy(int type, size_t bytes) {
    long long ns = (long long)bytes / BYTES_A_NS;
    enqueue((struct activity){.kind = CUPTI_ACTIVITY_KIND_MEMCPY, .type = type, .bytes = bytes, .end = ns},
            NULL);
    wait_until(streams->busy_until);
}

CUresult cuInit(unsigned flags) {
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *tool = path != NULL ? dlopen(path, RTLD_NOW) : NULL;
    int (*initialize)(void) = tool != NULL ? (int (*)(void))dlsym(tool, "InitializeInjection") : NULL;
    REQUIRE(path == NULL || (initialize != NULL && initialize() == 1));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    snprintf(name, length, "Double %d", device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = NULL;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)name;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    *stream = &streams[stream_count++];
    (*stream)->id = streams->id + stream_count;
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    REQUIRE(*event != NULL);
    (*event)->id = ++event_count;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *memory, size_t bytes) {
    ENTER(cuMemAlloc_v2);
    *memory = 1;
    return LEAVE(cuMemAlloc_v2);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
    ENTER(cuMemcpyHtoD_v2);
    copy(CUPTI_ACTIVITY_MEMCPY_KIND_HTOD, bytes);
    return LEAVE(cuMemcpyHtoD_v2);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
    ENTER(cuMemcpyDtoH_v2);
    copy(CUPTI_ACTIVITY_MEMCPY_KIND_DTOH, bytes);
    return LEAVE(cuMemcpyDtoH_v2);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra) {
    ENTER(cuLaunchKernel);
    long long ns = *(long long *)parameters[0];
    enqueue(
        (struct activity){.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, .name = (char *)function, .end = ns},
        stream);
    return LEAVE(cuLaunchKernel);
}

void double_launch_until(const char *name, void (*until)(void)) {
    ENTER(cuLaunchKernel);
    long long start = now_ns();
    (void)LEAVE(cuLaunchKernel);
    until();
    long long end = streams->busy_until = now_ns() + MS;
    note(
        (struct activity){
            .kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, .name = name, .start = start, .end = end},
        NULL);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER(cuEventRecord);
    event->time = later(now_ns(), or_default(stream)->busy_until);
    note((struct activity){.kind = CUPTI_ACTIVITY_KIND_CUDA_EVENT, .event = event->id}, stream);
    return LEAVE(cuEventRecord);
}

CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) {
    *ms = (float)(end->time - start->time) / MS;
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    ENTER(cuEventSynchronize);
    wait_until(event->time);
    note_wait(CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_EVENT_SYNCHRONIZE, NULL, event);
    return LEAVE(cuEventSynchronize);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ENTER(cuStreamWaitEvent);
    or_default(stream)->busy_until = later(or_default(stream)->busy_until, event->time);
    note_wait(CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_WAIT_EVENT, stream, event);
    return LEAVE(cuStreamWaitEvent);
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER(cuStreamSynchronize);
    wait_until(or_default(stream)->busy_until);
    note_wait(CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_SYNCHRONIZE, stream, NULL);
    return LEAVE(cuStreamSynchronize);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    ENTER(cuStreamBeginCapture_v2);
    stream->capture = calloc(1, sizeof *stream->capture);
    return LEAVE(cuStreamBeginCapture_v2);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    ENTER(cuStreamEndCapture);
    *graph = stream->capture;
    stream->capture = NULL;
    return LEAVE(cuStreamEndCapture);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    *executable = (CUgraphExec)graph;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    ENTER(cuGraphLaunch);
    CUgraph graph = (CUgraph)executable;
    for (int node = 0; node < graph->count; node++) {
        graph->nodes[node].graph = 1;
        enqueue(graph->nodes[node], stream);
    }
    return LEAVE(cuGraphLaunch);
}

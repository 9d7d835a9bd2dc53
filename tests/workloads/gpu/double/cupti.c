// A double of CUPTI. Its faults come from the environment:
//   DOUBLE_REFUSE    another tool has subscribed
//   DOUBLE_LATE_MS   a buffer is held back this long after its last command has ended
//   DOUBLE_DROP      every tenth kernel's record is dropped
#include <pthread.h>

#include "double.h"

// Its clock is not the host's.
#define EPOCH_NS 1700000000000000000LL
#define MAX_BUFFERS 1024
#define IDS 2048

union record {
    CUpti_Activity any;
    CUpti_ActivityKernel10 kernel;
    CUpti_ActivityMemcpy6 copy;
    CUpti_ActivityCudaEvent2 event;
    CUpti_ActivitySynchronization2 wait;
};

static struct buffer {
    uint8_t *bytes;
    size_t size, used;
    long long last_end;
} buffers[MAX_BUFFERS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static CUpti_CallbackFunc _Atomic callback;
static _Atomic char enabled_ids[IDS], enabled_kinds[CUPTI_ACTIVITY_KIND_COUNT];
static size_t buffer_count, dropped, kernel_count;
static _Thread_local int is_at_exit;

static void call(CUpti_CallbackId id, CUpti_ApiCallbackSite site, uint32_t correlation) {
    CUresult result = CUDA_SUCCESS;
    CUpti_CallbackData data = {
        .callbackSite = site, .correlationId = correlation, .functionReturnValue = &result};
    CUpti_CallbackFunc subscriber = callback;
    if (subscriber != NULL && enabled_ids[id]) {
        is_at_exit = site == CUPTI_API_EXIT;
        subscriber(NULL, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
        is_at_exit = 0;
    }
}

static union record record_of(const struct activity *it) {
    uint64_t start = EPOCH_NS + it->start;
    uint64_t end = EPOCH_NS + it->end;
    int is_write = it->type == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD;
    switch (it->kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
        return (union record){.kernel = {.kind = it->kind,
                                         .start = start,
                                         .end = end,
                                         .streamId = it->stream,
                                         .correlationId = it->correlation,
                                         .name = it->name,
                                         .graphId = it->graph}};
    case CUPTI_ACTIVITY_KIND_MEMCPY:
        return (union record){.copy = {.kind = it->kind,
                                       .copyKind = it->type,
                                       .bytes = it->bytes,
                                       .start = start,
                                       .end = end,
                                       .srcKind = is_write ? CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE
                                                           : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE,
                                       .dstKind = is_write ? CUPTI_ACTIVITY_MEMORY_KIND_DEVICE
                                                           : CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE,
                                       .streamId = it->stream,
                                       .correlationId = it->correlation}};
    case CUPTI_ACTIVITY_KIND_CUDA_EVENT:
        return (union record){.event = {.kind = it->kind,
                                        .correlationId = it->correlation,
                                        .streamId = it->stream,
                                        .eventId = it->event}};
    default:
        return (union record){.wait = {.kind = it->kind,
                                       .type = it->type,
                                       .correlationId = it->correlation,
                                       .streamId = it->stream,
                                       .cudaEventId = it->event}};
    }
}

// The buffer that has room for a record, if any.
static struct buffer *room(void) {
    if (buffer_count > 0 &&
        buffers[buffer_count - 1].used + sizeof(union record) <= buffers[buffer_count - 1].size) {
        return &buffers[buffer_count - 1];
    }
    struct buffer fresh = {0};
    size_t most_records;
    request(&fresh.bytes, &fresh.size, &most_records);
    if (fresh.bytes == NULL) {
        return NULL;
    }
    REQUIRE(buffer_count < MAX_BUFFERS && (uintptr_t)fresh.bytes % 8 == 0);
    buffers[buffer_count] = fresh;
    return &buffers[buffer_count++];
}

static void add(const struct activity *activity) {
    pthread_mutex_lock(&lock);
    if (enabled_kinds[activity->kind]) {
        int is_dropped = activity->name != NULL && ++kernel_count % 10 == 0 && getenv("DOUBLE_DROP") != NULL;
        struct buffer *buffer = is_dropped ? NULL : room();
        dropped += buffer == NULL;
        if (buffer != NULL) {
            *(union record *)(buffer->bytes + buffer->used) = record_of(activity);
            buffer->used += sizeof(union record);
            buffer->last_end = activity->end > buffer->last_end ? activity->end : buffer->last_end;
        }
    }
    pthread_mutex_unlock(&lock);
}

CUptiResult cuptiGetVersion(uint32_t *version) {
    *version = CUPTI_API_VERSION;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t *time) {
    *time = EPOCH_NS + now_ns();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
#define NAME(function) [CUPTI_DRIVER_TRACE_CBID_##function] = #function
    static const char *const names[IDS] = {
        NAME(cuMemAlloc_v2),      NAME(cuMemcpyHtoD_v2),     NAME(cuMemcpyDtoH_v2),
        NAME(cuLaunchKernel),     NAME(cuEventRecord),       NAME(cuEventSynchronize),
        NAME(cuStreamWaitEvent),  NAME(cuStreamSynchronize), NAME(cuStreamBeginCapture_v2),
        NAME(cuStreamEndCapture), NAME(cuGraphLaunch),
    };
    *name = domain == CUPTI_CB_DOMAIN_DRIVER_API && id < IDS ? names[id] : NULL;
    return *name != NULL ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *subscriber, CUpti_CallbackFunc function, void *data) {
    if (callback != NULL || getenv("DOUBLE_REFUSE") != NULL) {
        return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    }
    *subscriber = (CUpti_SubscriberHandle)&lock;
    callback = function;
    double_tool = (struct tool){call, add};
    return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle subscriber) {
    callback = NULL;
    for (int id = 0; id < IDS; id++) {
        enabled_ids[id] = 0;
    }
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle subscriber,
                                CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    enabled_ids[id] = enable != 0;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc on_request,
                                           CUpti_BuffersCallbackCompleteFunc on_complete) {
    // A buffer must go back to the tool that gave it.
    REQUIRE(buffer_count == 0);
    request = on_request;
    complete = on_complete;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    // That one would run kernels one at a time.
    REQUIRE(kind != CUPTI_ACTIVITY_KIND_KERNEL && request != NULL);
    enabled_kinds[kind] = 1;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    enabled_kinds[kind] = 0;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
    const char *late = getenv("DOUBLE_LATE_MS");
    long long done = now_ns() - (late != NULL ? atoll(late) * MS : 0);
    size_t kept = 0;
    pthread_mutex_lock(&lock);
    for (size_t index = 0; index < buffer_count; index++) {
        struct buffer buffer = buffers[index];
        if (buffer.last_end <= done || (flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED) != 0) {
            complete(NULL, 0, buffer.bytes, buffer.size, buffer.used);
        } else {
            buffers[kept++] = buffer;
        }
    }
    buffer_count = kept;
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t valid, CUpti_Activity **record) {
    uint8_t *next = *record == NULL ? buffer : (uint8_t *)*record + sizeof(union record);
    *record = (CUpti_Activity *)next;
    return next < buffer + valid ? CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count) {
    pthread_mutex_lock(&lock);
    *count = dropped;
    dropped = 0;
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiFinalize(void) {
    REQUIRE(is_at_exit && buffer_count == 0);
    for (int kind = 0; kind < CUPTI_ACTIVITY_KIND_COUNT; kind++) {
        REQUIRE(!enabled_kinds[kind]);
    }
    SAY("\"finalized\": %s", "true");
    return cuptiUnsubscribe(NULL);
}

// Fills a buffer with the newest activity records of the CUPTI whose headers it is built with.
#include <cupti.h>
#include <stddef.h>
#include <string.h>

#if CUDA_VERSION >= 13000
typedef CUpti_ActivityKernel10 Kernel;
#elif CUDA_VERSION >= 12000
typedef CUpti_ActivityKernel9 Kernel;
#else
typedef CUpti_ActivityKernel8 Kernel;
#endif

#if CUDA_VERSION >= 12080
typedef CUpti_ActivityMemcpy6 Copy;
typedef CUpti_ActivityCudaEvent2 Event;
typedef CUpti_ActivitySynchronization2 Wait;
#else
typedef CUpti_ActivityMemcpy5 Copy;
typedef CUpti_ActivityCudaEvent Event;
typedef CUpti_ActivitySynchronization Wait;
#endif

#define ADD(type, ...)                                                                                       \
    do {                                                                                                     \
        type record = {.contextId = 99, .correlationId = ++correlation, __VA_ARGS__};                        \
        memcpy(buffer + used, &record, sizeof record);                                                       \
        used += (sizeof record + 7) / 8 * 8;                                                                 \
    } while (0)
#define RAN .start = 1000, .end = 3000, .deviceId = 2, .streamId = 7
#define WAIT(what)                                                                                           \
    .kind = CUPTI_ACTIVITY_KIND_SYNCHRONIZATION, .type = CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_##what

// Returns how many bytes it has filled.
size_t fill(unsigned char *buffer) {
    size_t used = 0;
    uint32_t correlation = 0;
    ADD(Kernel, RAN, .kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, .name = "saxpy", .gridX = 11, .gridY = 12,
        .gridZ = 13, .blockX = 21, .blockY = 22, .blockZ = 23);
    ADD(Copy, RAN, .kind = CUPTI_ACTIVITY_KIND_MEMCPY, .bytes = 4096,
        .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD, .srcKind = CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE,
        .dstKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE);
    ADD(Copy, RAN, .kind = CUPTI_ACTIVITY_KIND_MEMCPY, .bytes = 4096,
        .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOH, .srcKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE,
        .dstKind = CUPTI_ACTIVITY_MEMORY_KIND_PINNED);
    ADD(CUpti_ActivityMemcpyPtoP4, RAN, .kind = CUPTI_ACTIVITY_KIND_MEMCPY2, .bytes = 4096);
    ADD(CUpti_ActivityMemset4, RAN, .kind = CUPTI_ACTIVITY_KIND_MEMSET, .bytes = 4096);
    ADD(Event, .kind = CUPTI_ACTIVITY_KIND_CUDA_EVENT, .streamId = 7, .eventId = 5);
    ADD(Wait, WAIT(EVENT_SYNCHRONIZE), .streamId = 7, .cudaEventId = 5);
    ADD(Wait, WAIT(STREAM_WAIT_EVENT), .streamId = 7, .cudaEventId = 5);
    ADD(Wait, WAIT(STREAM_SYNCHRONIZE), .streamId = 7);
    return used;
}

const size_t constants[] = {
    offsetof(CUpti_CallbackData, callbackSite),
    offsetof(CUpti_CallbackData, functionReturnValue),
    offsetof(CUpti_CallbackData, correlationId),
    CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED,
    CUPTI_CB_DOMAIN_DRIVER_API,
    CUPTI_CB_DOMAIN_RUNTIME_API,
    CUPTI_DRIVER_TRACE_CBID_SIZE,
    CUPTI_DRIVER_TRACE_CBID_cuMemcpyHtoDAsync_v2_ptsz,
    CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000,
    CUPTI_API_VERSION,
};

// NVTX's ranges in each of their forms.
#include <nvtx3/nvToolsExt.h>

#include "workload.h"

KEEP static long long solve(nvtxDomainHandle_t domain, nvtxStringHandle_t name) {
    nvtxEventAttributes_t attributes = {.version = NVTX_VERSION,
                                        .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                        .messageType = NVTX_MESSAGE_TYPE_REGISTERED,
                                        .message.registered = name};
    long long began = now_ns();
    nvtxDomainRangePushEx(domain, &attributes);
    SPIN(20 * MS);
    nvtxDomainRangePop(domain);
    return now_ns() - began;
}

int main(void) {
    nvtxDomainHandle_t domain = nvtxDomainCreateA("solver");
    nvtxStringHandle_t name = nvtxDomainRegisterStringA(domain, "solve");
    long long solving = 0;
    nvtxRangeId_t whole = nvtxRangeStartA("whole");
    for (int step = 0; step < 10; step++) {
        nvtxRangePushA("step");
        nvtxRangePushW(L"r\u00e9glage");
        SPIN(5 * MS);
        nvtxRangePop();
        solving += solve(domain, name);
        nvtxMarkA("<b>done\x1b[2J");
        nvtxRangePop();
    }
    nvtxRangeEnd(whole);
    // One pop too many does no harm.
    nvtxRangePop();
    SAY("\"solving\": %lld", solving);
    return 0;
}

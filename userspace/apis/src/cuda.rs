//! The calls of CUDA's runtime and driver that use a device or wait for one, and those of NCCL.

use crate::Arg::{self, Elements, Type, X};

/// What a CUDA or HIP call does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CudaOp {
    /// None of the others.
    Other,
    /// Launches one kernel.
    Launch,
    /// Launches a graph.
    Graph,
    /// Copies or fills memory, and returns at once if it can.
    Transfer,
    /// Copies or fills memory, and may wait until that is done.
    BlockingTransfer,
    /// Records an event on a stream.
    RecordEvent,
    /// Has a stream wait for an event.
    StreamWait,
    /// Waits for a stream or an event.
    Wait,
    /// Waits for the whole device.
    WaitForDevice,
    /// Frees memory, for which it may wait for the device.
    Free,
    /// Starts to capture commands in a graph, in place of running them.
    BeginCapture,
    /// Ends that.
    EndCapture,
}

impl CudaOp {
    /// That of the function `name`, in CUDA's runtime, its driver or HIP.
    pub fn of(name: &str) -> Self {
        let has = |word| name.contains(word);
        match () {
            _ if has("GraphLaunch") => Self::Graph,
            _ if has("Node") || has("HostFunc") || has("Config") => Self::Other,
            _ if has("Launch") => Self::Launch,
            _ if (has("Memcpy") || has("Memset")) && has("Async") => Self::Transfer,
            _ if has("Memcpy") || has("Memset") => Self::BlockingTransfer,
            _ if has("EventRecord") => Self::RecordEvent,
            _ if has("StreamWaitEvent") => Self::StreamWait,
            _ if has("StreamSynchronize") || has("EventSynchronize") => Self::Wait,
            _ if has("Synchronize") => Self::WaitForDevice,
            _ if has("Free") && !has("Async") => Self::Free,
            _ if has("BeginCapture") => Self::BeginCapture,
            _ if has("EndCapture") => Self::EndCapture,
            _ => Self::Other,
        }
    }
}

/// CUPTI reports these calls, so they have no wrappers. Others that lead to one of the driver's show as that.
pub(crate) const FUNCTIONS: &str = "\
    cudaLaunchKernel cudaLaunchKernelExC cudaLaunchCooperativeKernel cudaGraphLaunch \
    cudaMemcpy cudaMemcpyAsync cudaMemcpy2D cudaMemcpy2DAsync cudaMemcpy3D cudaMemcpy3DAsync cudaMemcpyPeer \
    cudaMemcpyPeerAsync cudaMemcpyToSymbol cudaMemcpyToSymbolAsync cudaMemcpyFromSymbol cudaMemcpyFromSymbolAsync \
    cudaMemcpyBatchAsync cudaMemset cudaMemsetAsync cudaMemset2D cudaMemset2DAsync cudaMemset3D cudaMemset3DAsync \
    cudaEventRecord cudaEventRecordWithFlags cudaStreamWaitEvent cudaEventSynchronize cudaStreamSynchronize \
    cudaDeviceSynchronize cudaMalloc cudaMallocHost cudaHostAlloc cudaFree cudaFreeHost cudaStreamBeginCapture \
    cudaStreamEndCapture \
    cuLaunchKernel cuLaunchKernelEx cuLaunchCooperativeKernel cuGraphLaunch \
    cuMemcpy cuMemcpyAsync cuMemcpyHtoD cuMemcpyHtoDAsync cuMemcpyDtoH cuMemcpyDtoHAsync cuMemcpyDtoD \
    cuMemcpyDtoDAsync cuMemcpy2D cuMemcpy2DAsync cuMemcpy2DUnaligned cuMemcpy3D cuMemcpy3DAsync cuMemcpyPeer \
    cuMemcpyPeerAsync cuMemcpyBatchAsync cuMemsetD8 cuMemsetD8Async cuMemsetD16 cuMemsetD16Async cuMemsetD32 \
    cuMemsetD32Async cuEventRecord cuEventRecordWithFlags cuStreamWaitEvent cuEventSynchronize cuStreamSynchronize \
    cuCtxSynchronize cuMemAlloc cuMemHostAlloc cuMemFree cuMemFreeHost cuStreamBeginCapture cuStreamEndCapture";

pub(crate) const NCCL_ROWS: &[(&str, &[Arg])] = &[
    ("ncclAllGather ncclAlltoAll", &[X, X, Elements, Type, X, X]),
    (
        "ncclAllReduce ncclBroadcast ncclReduceScatter ncclGather ncclScatter",
        &[X, X, Elements, Type, X, X, X],
    ),
    ("ncclReduce", &[X, X, Elements, Type, X, X, X, X]),
    ("ncclBcast ncclSend ncclRecv", &[X, Elements, Type, X, X, X]),
    ("ncclGroupEnd", &[]),
];

/// The size of an `ncclDataType_t`.
pub fn nccl_type_size(datatype: u32) -> Option<u64> {
    [1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1].get(datatype as usize).copied()
}

/// Whether the kernel `name` is one by which NCCL or RCCL communicates.
pub fn is_collective_kernel(name: &str) -> bool {
    let name = name.strip_prefix("void ").unwrap_or(name);
    ["nccl", "rccl", "msccl"].iter().any(|start| name.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::CudaOp::{self, *};

    #[test]
    fn a_call_is_known_by_its_name_in_each_api() {
        for (names, op) in [
            ("cudaLaunchKernelExC cuLaunchKernel hipExtModuleLaunchKernel", Launch),
            ("cudaGraphLaunch hipGraphLaunch", Graph),
            ("cudaMemcpyAsync cuMemsetD8Async", Transfer),
            ("cudaMemcpy hipMemcpyWithStream", BlockingTransfer),
            ("cudaStreamSynchronize hipEventSynchronize", Wait),
            ("cudaDeviceSynchronize cuCtxSynchronize", WaitForDevice),
            ("cudaLaunchHostFunc cudaGraphAddMemcpyNode cudaFreeAsync cudaStreamIsCapturing", Other),
        ] {
            names.split(' ').for_each(|name| assert_eq!(CudaOp::of(name), op, "{name}"));
        }
    }
}

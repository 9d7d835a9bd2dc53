//! OpenCL's functions.
//!
//! The layer takes what it needs of a call by itself. What these rows capture serves uprobes in a
//! process that has no layer.

use self::Action::*;
use self::ClOp::*;
use self::Size::*;
use crate::capture::Arg::{self, In, Out, X};
use crate::capture::{Count, Item};

/// What a command does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Action {
    Other,
    Kernel,
    Write,
    Read,
    Copy,
    Fill,
    Map,
    Unmap,
    Migrate,
    Marker,
    Barrier,
}

impl Action {
    /// Every action, in the order of their numbers.
    pub const ALL: [Self; 11] =
        [Other, Kernel, Write, Read, Copy, Fill, Map, Unmap, Migrate, Marker, Barrier];
}

/// How much a command moves or runs. Each number is a parameter's position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    /// It moves nothing.
    Nothing,
    /// Its arguments do not say.
    Untold,
    /// This many bytes.
    Bytes(u8),
    /// A block of bytes with these three sides.
    Region(u8),
    /// It maps `bytes` with `flags`, at `address` or else at its result.
    #[allow(missing_docs)]
    Mapping { flags: u8, bytes: Option<u8>, address: Option<u8> },
    /// What was mapped at this address.
    Mapped(u8),
    /// It runs its second parameter, with the global and local sizes that follow.
    Range,
    /// It runs its second parameter once.
    Task,
}

/// What an OpenCL function does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClOp {
    /// Nothing that is decoded.
    Plain,
    /// Makes an object that is not followed.
    Create,
    /// Returns nothing that tells of failure.
    Silent,
    /// Compiles a program.
    Build,
    /// Links programs into a new one.
    Link,
    /// Makes a queue, from flags or from a list of properties.
    CreateQueue,
    /// Makes a kernel of the given name.
    CreateKernel,
    /// Makes a kernel like the given one.
    CloneKernel,
    /// Makes kernels whose names are not told.
    CreateKernels,
    /// Makes an event that stands for no command.
    CreateUserEvent,
    /// Takes a reference to an event.
    RetainEvent,
    /// Gives one up.
    ReleaseEvent,
    /// Asks for an event's status, among other things.
    EventInfo,
    /// Asks for one of a command's device times.
    ProfilingInfo,
    /// Waits for a queue.
    Finish,
    /// Waits for a list of events.
    WaitForEvents,
    /// Puts a command on the queue that is its first parameter. The last field is the position of the
    /// flag that makes it block.
    Enqueue(Action, Size, Option<u8>),
}

impl ClOp {
    /// Whether it returns an object or an address, which is null if it fails, rather than an error code.
    pub fn returns_object(self) -> bool {
        matches!(self, Create | Link | CreateQueue | CreateKernel | CloneKernel | CreateUserEvent)
            || matches!(self, Enqueue(_, Mapping { address: None, .. }, _))
    }
}

/// The position of the list of events that a call waits for. Its length comes just before it.
pub fn wait_list(args: &[Arg]) -> Option<usize> {
    (1..args.len()).find(|&position| args[position] == list(position as u8 - 1))
}

/// Whether the extension's function `name` enqueues commands. Such calls go straight to the driver, and are not seen.
pub fn enqueues(name: &[u8]) -> bool {
    name.starts_with(b"clEnqueue")
}

/// The events that a call waits for, whose number is the parameter at `count`.
const fn list(count: u8) -> Arg {
    In(Item::Word, Count::Arg(count))
}

/// Receives the new command's event.
pub const EVENT: Arg = Out(Item::Word, Count::Fixed(1));
/// The name of an extension's function.
pub const EXTENSION: Arg = In(Item::Char, Count::Fixed(32));
const REGION: Arg = In(Item::Word, Count::Fixed(3));
const SIDES: Arg = In(Item::Word, Count::Arg(2));

const BUFFER_COPY: &[Arg] = &[X, X, X, X, X, X, X, list(6), EVENT];
const RECT_TRANSFER: &[Arg] = &[X, X, X, X, X, REGION, X, X, X, X, X, X, list(11), EVENT];
const IMAGE_TRANSFER: &[Arg] = &[X, X, X, X, X, X, X, X, X, list(8), EVENT];
const AFTER_ONE: &[Arg] = &[X, X, list(1), EVENT];
const AFTER_TWO: &[Arg] = &[X, X, X, list(2), EVENT];
const AFTER_THREE: &[Arg] = &[X, X, X, X, list(3), EVENT];
const AFTER_FIVE: &[Arg] = &[X, X, X, X, X, X, list(5), EVENT];

const fn row(name: &'static str, op: ClOp, parameters: usize) -> (&'static str, ClOp, &'static [Arg]) {
    (name, op, [X; 10].split_at(parameters).0)
}

#[rustfmt::skip]
pub(crate) const ROWS: &[(&str, ClOp, &[Arg])] = &[
    ("clEnqueueNDRangeKernel", Enqueue(Kernel, Range, None), &[X, X, X, X, SIDES, SIDES, X, list(6), EVENT]),
    ("clEnqueueTask", Enqueue(Kernel, Task, None), AFTER_TWO),
    ("clEnqueueNativeKernel", Enqueue(Kernel, Nothing, None), &[X, X, X, X, X, X, X, X, list(7), EVENT]),

    ("clEnqueueReadBuffer", Enqueue(Read, Bytes(4), Some(2)), BUFFER_COPY),
    ("clEnqueueWriteBuffer", Enqueue(Write, Bytes(4), Some(2)), BUFFER_COPY),
    ("clEnqueueCopyBuffer", Enqueue(Copy, Bytes(5), None), BUFFER_COPY),
    ("clEnqueueFillBuffer", Enqueue(Fill, Bytes(5), None), BUFFER_COPY),
    ("clEnqueueReadBufferRect", Enqueue(Read, Region(5), Some(2)), RECT_TRANSFER),
    ("clEnqueueWriteBufferRect", Enqueue(Write, Region(5), Some(2)), RECT_TRANSFER),
    ("clEnqueueCopyBufferRect", Enqueue(Copy, Region(5), None), &[X, X, X, X, X, REGION, X, X, X, X, X, list(10), EVENT]),
    ("clEnqueueMapBuffer", Enqueue(Map, Mapping { flags: 3, bytes: Some(5), address: None }, Some(2)),
        &[X, X, X, X, X, X, X, list(6), EVENT, X]),
    ("clEnqueueUnmapMemObject", Enqueue(Unmap, Mapped(2), None), AFTER_THREE),
    ("clEnqueueMigrateMemObjects", Enqueue(Migrate, Untold, None), &[X, X, X, X, X, list(4), EVENT]),

    ("clEnqueueReadImage", Enqueue(Read, Untold, Some(2)), IMAGE_TRANSFER),
    ("clEnqueueWriteImage", Enqueue(Write, Untold, Some(2)), IMAGE_TRANSFER),
    ("clEnqueueCopyImage", Enqueue(Copy, Untold, None), BUFFER_COPY),
    ("clEnqueueCopyImageToBuffer", Enqueue(Copy, Untold, None), BUFFER_COPY),
    ("clEnqueueCopyBufferToImage", Enqueue(Copy, Untold, None), BUFFER_COPY),
    ("clEnqueueFillImage", Enqueue(Fill, Untold, None), AFTER_FIVE),
    ("clEnqueueMapImage", Enqueue(Map, Mapping { flags: 3, bytes: None, address: None }, Some(2)),
        &[X, X, X, X, X, X, X, X, X, list(8), EVENT, X]),

    ("clEnqueueSVMMemcpy", Enqueue(Other, Bytes(4), Some(1)), AFTER_FIVE),
    ("clEnqueueSVMMemFill", Enqueue(Fill, Bytes(4), None), AFTER_FIVE),
    ("clEnqueueSVMMap", Enqueue(Map, Mapping { flags: 2, bytes: Some(4), address: Some(3) }, Some(1)), AFTER_FIVE),
    ("clEnqueueSVMUnmap", Enqueue(Unmap, Mapped(1), None), AFTER_TWO),
    ("clEnqueueSVMMigrateMem", Enqueue(Migrate, Untold, None), AFTER_FIVE),
    ("clEnqueueSVMFree", Enqueue(Other, Nothing, None), AFTER_FIVE),

    ("clEnqueueMarkerWithWaitList", Enqueue(Marker, Nothing, None), AFTER_ONE),
    ("clEnqueueBarrierWithWaitList", Enqueue(Barrier, Nothing, None), AFTER_ONE),
    ("clEnqueueMarker", Enqueue(Marker, Nothing, None), &[X, EVENT]),
    ("clEnqueueBarrier", Enqueue(Barrier, Nothing, None), &[X]),
    ("clEnqueueWaitForEvents", Enqueue(Barrier, Nothing, None), &[X, X, list(1)]),
    ("clEnqueueAcquireGLObjects", Enqueue(Other, Nothing, None), AFTER_THREE),
    ("clEnqueueReleaseGLObjects", Enqueue(Other, Nothing, None), AFTER_THREE),

    ("clFinish", Finish, &[X]),
    ("clWaitForEvents", WaitForEvents, &[X, list(0)]),
    ("clGetEventInfo", EventInfo, &[X, X, X, Out(Item::Int, Count::Fixed(1)), X]),
    ("clGetEventProfilingInfo", ProfilingInfo, &[X, X, X, Out(Item::Word, Count::Fixed(1)), X]),
    ("clCreateUserEvent", CreateUserEvent, &[X, X]),
    ("clRetainEvent", RetainEvent, &[X]),
    ("clReleaseEvent", ReleaseEvent, &[X]),

    ("clCreateCommandQueue", CreateQueue, &[X, X, X, X]),
    ("clCreateCommandQueueWithProperties", CreateQueue, &[X, X, In(Item::Word, Count::Fixed(6)), X]),
    ("clCreateKernel", CreateKernel, &[X, In(Item::Char, Count::Fixed(256)), X]),
    ("clCloneKernel", CloneKernel, &[X, X]),
    ("clCreateKernelsInProgram", CreateKernels, &[X, X, Out(Item::Word, Count::Arg(1)), X]),

    ("clGetExtensionFunctionAddress", Silent, &[EXTENSION]),
    ("clGetExtensionFunctionAddressForPlatform", Silent, &[X, EXTENSION]),

    ("clBuildProgram", Build, &[X; 6]),
    ("clCompileProgram", Build, &[X; 9]),
    ("clLinkProgram", Link, &[X; 9]),

    row("clGetPlatformIDs", Plain, 3), row("clGetPlatformInfo", Plain, 5),
    row("clUnloadPlatformCompiler", Plain, 1), row("clGetDeviceIDs", Plain, 5),
    row("clGetDeviceInfo", Plain, 5), row("clCreateSubDevices", Plain, 5), row("clRetainDevice", Plain, 1),
    row("clReleaseDevice", Plain, 1), row("clGetDeviceAndHostTimer", Plain, 3),
    row("clGetHostTimer", Plain, 2), row("clCreateContext", Create, 6),
    row("clCreateContextFromType", Create, 5), row("clRetainContext", Plain, 1),
    row("clReleaseContext", Plain, 1), row("clGetContextInfo", Plain, 5),
    row("clSetContextDestructorCallback", Plain, 3), row("clRetainCommandQueue", Plain, 1),
    row("clReleaseCommandQueue", Plain, 1), row("clGetCommandQueueInfo", Plain, 5),
    row("clSetCommandQueueProperty", Plain, 4), row("clFlush", Plain, 1),
    row("clSetDefaultDeviceCommandQueue", Plain, 3), row("clCreateBuffer", Create, 5),
    row("clCreateBufferWithProperties", Create, 6), row("clCreateSubBuffer", Create, 5),
    row("clCreateImage", Create, 6), row("clCreateImageWithProperties", Create, 7),
    row("clCreateImage2D", Create, 8), row("clCreateImage3D", Create, 10), row("clCreatePipe", Create, 6),
    row("clGetPipeInfo", Plain, 5), row("clRetainMemObject", Plain, 1), row("clReleaseMemObject", Plain, 1),
    row("clGetMemObjectInfo", Plain, 5), row("clGetImageInfo", Plain, 5),
    row("clGetSupportedImageFormats", Plain, 6), row("clSetMemObjectDestructorCallback", Plain, 3),
    row("clSVMAlloc", Create, 4), row("clSVMFree", Silent, 2), row("clCreateSampler", Create, 5),
    row("clCreateSamplerWithProperties", Create, 3), row("clRetainSampler", Plain, 1),
    row("clReleaseSampler", Plain, 1), row("clGetSamplerInfo", Plain, 5),
    row("clCreateProgramWithSource", Create, 5), row("clCreateProgramWithBinary", Create, 7),
    row("clCreateProgramWithBuiltInKernels", Create, 5), row("clCreateProgramWithIL", Create, 4),
    row("clRetainProgram", Plain, 1), row("clReleaseProgram", Plain, 1), row("clGetProgramInfo", Plain, 5),
    row("clGetProgramBuildInfo", Plain, 6), row("clSetProgramReleaseCallback", Plain, 3),
    row("clSetProgramSpecializationConstant", Plain, 4), row("clUnloadCompiler", Plain, 0),
    row("clRetainKernel", Plain, 1), row("clReleaseKernel", Plain, 1), row("clSetKernelArg", Plain, 4),
    row("clSetKernelArgSVMPointer", Plain, 3), row("clSetKernelExecInfo", Plain, 4),
    row("clGetKernelInfo", Plain, 5), row("clGetKernelArgInfo", Plain, 6),
    row("clGetKernelWorkGroupInfo", Plain, 6), row("clGetKernelSubGroupInfo", Plain, 8),
    row("clSetUserEventStatus", Plain, 2), row("clSetEventCallback", Plain, 4),
    row("clCreateFromGLBuffer", Create, 4), row("clCreateFromGLTexture", Create, 6),
    row("clCreateFromGLRenderbuffer", Create, 4), row("clCreateFromGLTexture2D", Create, 6),
    row("clCreateFromGLTexture3D", Create, 6), row("clGetGLObjectInfo", Plain, 3),
    row("clGetGLTextureInfo", Plain, 5),
];

#[cfg(test)]
mod tests {
    use super::*;

    /// A wrapper that forwards too few parameters would corrupt the call.
    #[test]
    fn rows_agree_with_the_khronos_headers() {
        let read =
            |name| std::fs::read_to_string(format!("/usr/include/CL/{name}")).expect("the OpenCL headers");
        let header = read("cl.h") + &read("cl_gl.h");
        for &(name, op, args) in ROWS {
            let (before, after) = header.split_once(&format!("{name}(")).expect(name);
            let mut depth = 1;
            let outer = after.chars().map_while(|c| {
                depth += i32::from(c == '(') - i32::from(c == ')');
                (depth > 0).then_some(if depth == 1 { c } else { ' ' })
            });
            let outer: String = outer.collect();
            let parameters: Vec<_> = outer.split(',').map(str::trim).filter(|text| *text != "void").collect();
            assert_eq!(parameters.len(), args.len(), "{name}");
            let returns_code = before.rsplit("extern").next().unwrap().contains("cl_int");
            assert_eq!(returns_code, !op.returns_object() && op != Silent, "{name}");
            let Enqueue(_, size, blocking) = op else { continue };
            let is = |position: u8, text| assert!(parameters[usize::from(position)].contains(text), "{name}");
            assert_eq!(
                blocking.map(usize::from),
                parameters.iter().position(|text| text.contains("blocking"))
            );
            assert_eq!(
                args.iter().position(|arg| *arg == EVENT),
                parameters.iter().position(|text| text.ends_with(" event"))
            );
            match size {
                Bytes(at) | Mapping { bytes: Some(at), .. } => is(at, " size"),
                Region(at) => is(at, "region"),
                Mapped(at) => is(at, "_ptr"),
                _ => {}
            }
            assert_eq!(
                wait_list(args),
                parameters.iter().position(|text| text.contains("const cl_event")),
                "{name}"
            );
        }
    }
}

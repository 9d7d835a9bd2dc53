//! Turns OpenCL calls and the layer's records into device commands.

mod devices;
mod layered;
mod observed;

use weft_apis::Op;
use weft_apis::opencl::{Action, ClOp};
use weft_gpu_bridge::record::{HostMemory, Record, Work};
use weft_gpu_bridge::series::Series;
use weft_proto::{CommandId, CommandKind, Kind, Memory, NameId, Nanos, QueueId, Role};

use self::devices::Devices;
use self::layered::Layered;
use self::observed::Observed;
use crate::calls::{Call, Context, Returned};
use crate::output::Output;

/// The result of a call that returned a null object. Its error code is not read, and no code is positive.
const NULL_RESULT: i32 = 1;

/// What a call with this operation can wait for.
pub fn role(op: ClOp) -> Role {
    match op {
        ClOp::Finish | ClOp::WaitForEvents => Role::DeviceWait,
        ClOp::Enqueue(..) => Role::Enqueue,
        ClOp::Build | ClOp::Link => Role::Build,
        _ => Role::Other,
    }
}

/// One process's devices, queues and commands.
#[derive(Default)]
pub struct Decoder {
    devices: Devices,
    /// Present once the layer has spoken. It then tells of every command, so the calls need not.
    layered: Option<Layered>,
    observed: Observed,
}

impl Decoder {
    /// A record in which the layer describes a queue, or gives commands' times.
    pub fn layer(&mut self, cx: &mut Context, time: Nanos, body: &[u64]) {
        if let Some(record) = Record::decode(body) {
            self.layered.get_or_insert_default().record(&mut self.devices, cx, time, record);
        } else if let Some(series) = Series::decode(body) {
            self.layered.get_or_insert_default().series(&mut self.devices, cx, time, series);
        }
    }

    /// Whether the layer has spoken.
    pub fn has_layer(&self) -> bool {
        self.layered.is_some()
    }

    /// The id of the layer's queue `number`.
    pub fn queue(&mut self, cx: &mut Context, number: u32) -> QueueId {
        self.layered.get_or_insert_default().queue(&mut self.devices, cx, number).id
    }

    /// The event of an enqueue that the layer saw, without its command's id.
    pub fn enqueue(&mut self, cx: &mut Context, queue: u32, work: Work, blocking: bool, name: &[u8]) -> Kind {
        let name = if name.is_empty() { NameId::NONE } else { cx.out.kernel_name(name) };
        enqueue_events(self.queue(cx, queue), CommandId::NONE, work, name, blocking).0
    }

    /// A call has begun, and its `Enter` has been written.
    pub fn enter(&mut self, cx: &mut Context, call: &Call) {
        if let Op::OpenCl(op) = call.row.op
            && self.layered.is_none()
        {
            self.observed.enter(&mut self.devices, cx, op, call);
        }
    }

    /// It has returned, and its `Exit` is about to be written. Returns its error code.
    pub fn exit(&mut self, cx: &mut Context, call: &Call, returned: &Returned) -> i32 {
        let Op::OpenCl(op) = call.row.op else { return 0 };
        let code = match op {
            ClOp::Silent => 0,
            _ if op.returns_object() => NULL_RESULT * i32::from(returned.result == 0),
            _ => returned.result as i32,
        };
        if code == 0 && self.layered.is_none() {
            self.observed.succeeded(&mut self.devices, cx, op, call, returned);
        }
        code
    }

    /// Records of this process may have been lost.
    pub fn lost(&mut self) {
        self.observed.forget_handles();
    }

    /// The process, or the recording, has ended.
    pub fn finish(&mut self, out: &mut Output, time: Nanos) {
        self.observed.flush(&mut self.devices, out, time);
        std::mem::take(self).devices.close(out);
    }
}

/// The event that tells of an enqueue, and that of a kernel's sizes.
fn enqueue_events(
    queue: QueueId,
    command: CommandId,
    work: Work,
    name: NameId,
    blocking: bool,
) -> (Kind, Option<Kind>) {
    let kind = match work.action {
        Action::Other => CommandKind::Other,
        Action::Kernel => CommandKind::Kernel,
        Action::Write => CommandKind::Write,
        Action::Read => CommandKind::Read,
        Action::Copy => CommandKind::Copy,
        Action::Fill => CommandKind::Fill,
        Action::Map => CommandKind::Map,
        Action::Unmap => CommandKind::Unmap,
        Action::Migrate => CommandKind::Migrate,
        Action::Marker => CommandKind::Marker,
        Action::Barrier => CommandKind::Barrier,
    };
    let memory = match work.memory {
        HostMemory::Unknown => Memory::Unknown,
        HostMemory::Pageable => Memory::Pageable,
        HostMemory::Pinned => Memory::Pinned,
    };
    let size = work.size.map(|size| {
        let [global_x, global_y, global_z] = size.global;
        let [local_x, local_y, local_z] = size.local.map(|side| side as u32);
        Kind::WorkSize { global_x, global_y, global_z, local_x, local_y, local_z }
    });
    (Kind::Enqueue { queue, command, kind, name, bytes: work.bytes.into(), memory, blocking }, size)
}

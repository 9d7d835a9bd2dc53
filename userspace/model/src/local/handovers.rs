//! Finds the waits in the OpenMP calls that hand something from one thread to others: doacross loops, `copyprivate`
//! and libomp's tree reductions.
//!
//! Their arguments do not say which thread is awaited. Such a call returns as soon as that one has made its own, so it
//! has waited for the last of those that began while it ran.

use weft_proto::*;

use super::threads::Frame;
use super::{Local, Peers};
use crate::output::*;

/// The kind of wait that the function `name` has a part in, whether it can end one, and whether it can have one.
fn part(name: &str) -> Option<(WaitKind, bool, bool)> {
    if name.contains("doacross") {
        return Some((WaitKind::OmpTaskWait, name.ends_with("_post"), name.ends_with("_wait")));
    }
    (name.starts_with("__kmpc_reduce") || name.contains("_single_copy_")).then_some((
        WaitKind::OmpBarrier,
        true,
        true,
    ))
}

impl<P: Peers> Local<P> {
    #[inline(never)]
    pub(crate) fn enter_work_share(&mut self, origin: Origin, definitions: &Definitions) {
        if let Some((_, true, _)) = part(&definitions.functions[origin.function].name) {
            self.process_mut(origin.thread).last_handover = origin.point();
        }
    }

    /// What the call of `frame`, which ends now, has waited for.
    #[inline(never)]
    pub(crate) fn handover(&mut self, frame: &Frame, definitions: &Definitions) -> Option<Dependency> {
        let (kind, _, waits) = part(&definitions.functions[frame.origin.function].name)?;
        let met = self.process_mut(frame.origin.thread).last_handover;
        (waits && met.thread != frame.origin.thread && met.time > frame.resumed)
            .then(|| Dependency::on_thread(kind, met, 0))
    }
}

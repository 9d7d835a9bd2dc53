//! The remedy for waiting on storage.

use super::{Proposal, at};
use crate::diagnosis::activity::Activity;
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::findings::Property;

impl Evidence<'_> {
    /// Only a sleep that cannot be interrupted is known to be for storage. Any other may be for a pipe or a socket.
    pub(super) fn spare_io(&self, stalls: &Property) -> Option<Proposal> {
        let stalled = self.working_threads().flat_map(|(id, thread)| {
            let calls = thread
                .analysed
                .blocked
                .iter()
                .filter(|(call, _)| call.is_some() && self.name_of(**call) == stalls.name);
            calls.map(move |(&call, &(_, _, stalled_ns))| (id, Activity::Blocked(call), stalled_ns as f64))
        });
        let cuts = Vec::from_iter(stalled.filter(|cut| cut.2 > 0.0));
        let how =
            if stalls.name.contains("sync") { "Sync once, at the end" } else { "Use storage that keeps up" };
        let text = format!(
            "Stop waiting for storage in {}{}. {how}, or leave it to a thread in the background.",
            stalls.name,
            at(&stalls.path)
        );
        let proposal = (!cuts.is_empty()).then(|| Proposal::new("io", text, cuts).at(stalls.path.clone()))?;
        Some(Proposal { spread: [0.5, 1.2], answers: &["io_stall"], ..proposal })
    }
}

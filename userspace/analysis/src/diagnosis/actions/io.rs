//! The remedy for waiting on storage.

use super::{Proposal, at};
use crate::diagnosis::activity::Activity;
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::findings::Property;

impl Evidence<'_> {
    pub(super) fn spare_io(&self, stalls: &Property) -> Option<Proposal> {
        let is_in_call = |activity| match activity {
            Activity::Blocked(call) | Activity::Kernel(call) => self.name_of(call) == stalls.name,
            _ => stalls.is_synchronous,
        };
        let cuts = Vec::from_iter(stalls.cuts.iter().copied().filter(|cut| is_in_call(cut.1)));
        let how = match stalls.name.as_str() {
            "" if stalls.object.starts_with("page faults") => {
                "Read the file ahead, or give the program more memory"
            }
            "" => return None,
            name if name.contains("sync") => "Sync less often, or leave it to a thread in the background",
            _ if stalls.is_synchronous => {
                "Open the file without O_SYNC or O_DSYNC, and sync once after many writes"
            }
            _ => "Use storage that keeps up, or leave it to a thread in the background",
        };
        let text = format!("Stop waiting for storage in {}{}. {how}.", stalls.object, at(&stalls.path));
        let proposal = (!cuts.is_empty()).then(|| Proposal::new("io", text, cuts).at(stalls.path.clone()))?;
        Some(Proposal { spread: [0.5, 1.2], answers: &["io_stall"], ..proposal })
    }
}

//! The remedy for allocation churn: memory that goes back to the kernel, and is faulted in again.

use super::{Proposal, at, most_for_a_thread};
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::findings::Property;
use crate::diagnosis::naming::Namer;

impl Evidence<'_> {
    pub(super) fn keep_memory(&self, faults: &Property, namer: &mut Namer) -> Option<Proposal> {
        let in_calls = self.churn(faults.cost())?;
        let is_tuned = self.workers().iter().any(|worker| {
            let variables = &self.definitions.processes[worker.process].variables;
            variables.contains_key("MALLOC_TRIM_THRESHOLD_") && variables.contains_key("MALLOC_MMAP_MAX_")
        });
        let allocating = self.allocating_path(namer);
        let is_python =
            allocating.first().and_then(|site| site.file.as_ref()).is_some_and(|file| file.ends_with(".py"));
        let setting = format!(
            ", or set {}MALLOC_TRIM_THRESHOLD_=4000000000 and MALLOC_MMAP_MAX_=0",
            if is_python { "PYTHONMALLOC=malloc, " } else { "" }
        );
        let text = format!(
            "Keep memory that is freed and allocated again{}: each time, it is faulted in anew. The faults are mostly{}. Reuse the buffers{}.",
            if allocating.is_empty() { String::new() } else { format!(", as{}", at(&allocating)) },
            if faults.path.is_empty() { " in one function".into() } else { at(&faults.path) },
            if is_tuned { "" } else { &setting }
        );
        Some(Proposal {
            // Fresh pages also push the program's data out of the caches.
            spread: [0.8, 1.3],
            doubt_ns: self.sampling_doubt(most_for_a_thread(&faults.cuts)),
            answers: &["page_faults"],
            ..Proposal::new("allocation", text, [in_calls, faults.cuts.clone()].concat())
                .at(if allocating.is_empty() { faults.path.clone() } else { allocating })
        })
    }
}

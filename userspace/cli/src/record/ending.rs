//! Says how the job ended, if it went wrong, in the recorder's closing lines.

use std::path::Path;

use weft_analysis::summary::Ending;
use weft_proto::Trace;
use weft_record::Outcome;

/// The largest file whose events are read for this, which keeps the wait under a few seconds.
const MAX_READ_BYTES: u64 = 16 << 20;
/// A job that is stuck makes few events, so a larger file of a job that lives on is not searched for a hang.
const MAX_HUNG_BYTES: u64 = 1 << 20;

/// How the job that was recorded in `path` went wrong. If the file cannot be read, `weft report` will say why.
pub fn failure(outcome: &Outcome, path: &Path) -> Option<Ending> {
    let size = path.metadata().ok().filter(|file| file.is_file())?.len();
    let may_hang = outcome.has_survivors && outcome.ranks > 0 && size <= MAX_HUNG_BYTES;
    let trace = (outcome.has_failures || may_hang).then(|| Trace::open(&[path]))?.ok()?;
    let ending = match size <= MAX_READ_BYTES {
        true => weft_analysis::ending(&trace).ok()?,
        false => weft_analysis::ending_by_status(&trace),
    };
    ending.is_failure().then_some(ending)
}

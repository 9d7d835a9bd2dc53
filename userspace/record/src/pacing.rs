//! Decides how long the recorder sleeps between rounds. A round starts with cold caches, which costs the job more than
//! its work does, so rounds are as rare as the buffers and the processes allow. A buffer that fills ends a sleep early.

use std::time::Duration;

use weft_proto::Nanos;

/// While processes come and go, or await their probes. Their settings must be read while they live.
const BUSY: Duration = Duration::from_millis(10);
/// For a whole system on which little happens, or nothing whose details are read.
const IDLE: Duration = Duration::from_millis(25);
/// For a launched job that has settled down.
pub const SETTLED: Duration = Duration::from_millis(250);
/// How long after its last new process or library a job counts as settled.
const SETTLING: Nanos = 100_000_000;

/// What kind of recording it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// Its processes report in when they need the recorder.
    Launched,
    /// It has to notice for itself what they load.
    Attached,
    /// The same, for the whole system.
    System,
    /// The same, while no process's details are read.
    Anonymous,
}

#[derive(Default)]
pub struct Pacer {
    last_change: Nanos,
}

impl Pacer {
    /// A process has started or loaded code, or many threads have ended.
    pub fn note_change(&mut self, time: Nanos) {
        self.last_change = time;
    }

    /// The sleep after the round at `now`, whose fullest buffer was `fill`.
    pub fn pause(&self, pace: Pace, now: Nanos, fill: f32) -> Duration {
        match pace {
            _ if fill >= 0.5 => Duration::ZERO,
            Pace::Launched if now.saturating_sub(self.last_change) > SETTLING => SETTLED,
            Pace::System if fill < 0.001 => IDLE,
            Pace::Anonymous if fill < 0.05 => IDLE,
            Pace::Attached | Pace::System | Pace::Anonymous if fill >= 0.05 => BUSY / 5,
            _ => BUSY,
        }
    }
}

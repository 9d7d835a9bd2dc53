//! Puts the clocks of several hosts on one time line.
//!
//! Wall-clock snapshots give a first answer, which is as good as the hosts' time service. Messages and
//! collectives then bound it, since no effect precedes its cause. Where they contradict it, they decide.

mod constraints;
mod evidence;
mod solve;
#[cfg(test)]
mod tests;

use weft_proto::{ClockShift, Error, FileInfo, Nanos, Selection, Trace};

pub use self::constraints::{ClockConstraints, RankFiles};
use self::evidence::Orders;
use crate::sync_log::SyncLog;

/// Clocks are taken to differ in rate by no more than this. The kernel lets NTP steer each by half as much.
const MAX_DRIFT: f64 = 1e-3;
/// Over a shorter time, the jitter of two snapshots would pass for drift.
const MIN_DRIFT_SPAN: Nanos = 100_000_000;

/// Sets each host's [`ClockShift`] and then selects `selection`, whose times depend on those shifts.
///
/// A shift's `error_ns` bounds its distance from the first host's clock. It is `None` for a host that
/// traffic in both directions does not connect to that one. With several hosts, this reads the selected
/// ranks once from their start, because messages are matched by counting.
pub fn align(trace: &mut Trace, selection: Selection) -> Result<(), Error> {
    if trace.files().len() > 1 {
        let rough = by_wall_clocks(trace);
        set(trace, &rough);
        let latest_start =
            trace.files().iter().map(|file| shifted(trace, file, file.start)).max().unwrap_or(0);
        // Hosts that seem to start later may only have wrong wall clocks.
        let to = selection.to.map(|to| to.saturating_add(latest_start - trace.whole_span().0).max(1));
        trace.select(Selection { from: None, to, ranks: selection.ranks.clone() })?;
        let refined = refine(trace, |centres| evidence::from_events(trace, centres));
        set(trace, &refined);
    }
    trace.select(selection)
}

/// The same for a whole trace, from the blocks of [`ClockConstraints`] that each file gave alone. `logs` is called once
/// the first shifts are set.
pub fn align_by_logs<'a, B: FnMut(&mut Vec<u8>)>(
    trace: &mut Trace,
    logs: impl FnOnce(&Trace) -> Vec<SyncLog<'a, B>>,
) {
    if trace.files().len() > 1 {
        let rough = by_wall_clocks(trace);
        set(trace, &rough);
        let refined = refine(trace, |centres| evidence::from_logs(trace, logs(trace), centres));
        set(trace, &refined);
    }
}

fn shifted(trace: &Trace, file: &FileInfo, time: Nanos) -> Nanos {
    trace.definitions().shift(file.host).apply(time)
}

fn middle(file: &FileInfo) -> Nanos {
    file.start.midpoint(file.end)
}

/// Sets one shift a file, all raised together if a host would otherwise start before time 0.
fn set(trace: &mut Trace, shifts: &[ClockShift]) {
    let start = |(file, shift): (&FileInfo, &ClockShift)| {
        let drifted = (file.start as f64 - shift.origin as f64) * shift.drift;
        (file.start as i64).saturating_add(shift.offset).saturating_add(drifted as i64)
    };
    let lift = trace.files().iter().zip(shifts).map(start).fold(0, i64::min);
    for (index, shift) in shifts.iter().enumerate() {
        let offset = shift.offset.saturating_sub(lift);
        trace.set_shift(trace.files()[index].host, ClockShift { offset, ..*shift });
    }
}

/// The wall clock less the host's own at the middle of `file`, and how fast that difference grows.
fn wall_clock(trace: &Trace, file: &FileInfo) -> Option<(i128, f64)> {
    let snapshots = || trace.definitions().wall_clocks.iter().filter(|clock| clock.host_id() == file.host);
    let first = snapshots().min_by_key(|clock| clock.monotonic_ns)?;
    let last = snapshots().max_by_key(|clock| clock.monotonic_ns)?;
    let [early, late] =
        [first, last].map(|clock| i128::from(clock.realtime_ns) - i128::from(clock.monotonic_ns));
    let span = last.monotonic_ns - first.monotonic_ns;
    let drift = (late - early) as f64 / span as f64;
    // A larger change is a step of the wall clock, and says nothing of rates.
    let drift = if span >= MIN_DRIFT_SPAN && drift.abs() <= MAX_DRIFT { drift } else { 0.0 };
    Some((early + ((middle(file) as f64 - first.monotonic_ns as f64) * drift) as i128, drift))
}

fn by_wall_clocks(trace: &Trace) -> Vec<ClockShift> {
    let clocks: Vec<_> = trace.files().iter().map(|file| (middle(file), wall_clock(trace, file))).collect();
    let reference = clocks.iter().find_map(|&(origin, clock)| Some((origin, clock?)));
    let shift = |&(origin, clock): &(Nanos, Option<(i128, f64)>)| {
        let (Some((lead, drift)), Some((base, (base_lead, base_drift)))) = (clock, reference) else {
            return ClockShift { origin, ..Default::default() };
        };
        let since_base = (i128::from(origin) + lead - i128::from(base) - base_lead) as f64;
        let offset = lead - base_lead - (since_base * base_drift / (1.0 + base_drift)) as i128;
        let offset = offset.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        ClockShift { origin, offset, drift: (1.0 + drift) / (1.0 + base_drift) - 1.0, error_ns: None }
    };
    clocks.iter().map(shift).collect()
}

/// Corrects the present shifts by what the events prove.
fn refine(trace: &Trace, orders: impl FnOnce(&[i64]) -> Orders) -> Vec<ClockShift> {
    let files = trace.files();
    let centres: Vec<_> = files.iter().map(|file| shifted(trace, file, middle(file)) as i64).collect();
    let hosts: Vec<_> = (files.iter().zip(&centres))
        .map(|(file, centre)| solve::Host {
            centre: (centre - centres[0]) as f64,
            reach: ((file.end - file.start) as f64 / 2.0).max(1.0),
        })
        .collect();
    let clocks = solve::solve(&hosts, &orders(&centres));
    let shift = |(file, clock): (&FileInfo, solve::Clock)| ClockShift {
        origin: middle(file),
        offset: (centres[0] - middle(file) as i64).saturating_add(clock.line.at_zero.round() as i64),
        drift: (1.0 + trace.definitions().shift(file.host).drift) * clock.line.rate - 1.0,
        error_ns: clock.error.map(|error| error.ceil() as Nanos),
    };
    files.iter().zip(clocks).map(shift).collect()
}

//! Fits a device's clock to the host's, from the commands themselves.
//!
//! A command is queued during its enqueue call, and ends before the host learns that it has. Each of those
//! facts rules out half of the (offset, drift) plane, so what remains is a small convex polygon however
//! many commands there are. No straight line holds for long, so the run is cut into segments.

/// Oscillators and NTP's slewing stay within this, so it is the drift allowed until commands say otherwise.
const USUAL_DRIFT: f64 = 1e-3;
const WIDEST_DRIFT: f64 = 0.1;
/// How far the chosen drift keeps from the edge of what is possible.
const DRIFT_MARGIN: f64 = 20e-6;
const SEGMENT_NS: u64 = 10_000_000_000;
/// A line that fails sooner than this was too strict for the driver, rather than outrun by its clock.
const YOUNG_NS: u64 = 500_000_000;
const FIRST_SLACK_NS: f64 = 250.0;
const MOST_SLACK_NS: f64 = 1e11;
const MOST_CORNERS: usize = 64;

/// What one command says about the two clocks, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Observation {
    /// On the host's clock, just before the enqueue call.
    pub before: u64,
    /// On the host's clock, just after it.
    pub after: u64,
    /// On the host's clock, once the command was known to have ended.
    pub learned: u64,
    /// On the device's clock.
    pub queued: u64,
    /// On the device's clock.
    pub end: u64,
}

/// host = `host_ns` + (device − `device_ns`) × (1 + `drift`)
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fit {
    /// A reading of the device's clock.
    pub device_ns: u64,
    /// The same moment on the host's.
    pub host_ns: u64,
    /// How much faster the host's clock runs.
    pub drift: f64,
    /// The most that any other line which explains the segment's commands differs from this one.
    pub error_ns: u64,
}

/// What an observation did to the fit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Update {
    /// The last fit that was announced explains it.
    Holds,
    /// The segment has a new fit, which explains its earlier commands too.
    Revised(Fit),
    /// It is the first of a new segment.
    Started {
        /// The final fit of the segment before.
        closed: Option<Fit>,
        /// The new segment's.
        fit: Fit,
    },
    /// No line explains it: the command outlasted the time that the host saw pass.
    Impossible,
}

/// A line, relative to its segment's origin.
#[derive(Clone, Copy, Debug, Default)]
struct Line {
    offset: f64,
    drift: f64,
}

impl Line {
    fn at(self, elapsed: f64) -> f64 {
        self.offset + self.drift * elapsed
    }

    fn towards(self, other: Self, share: f64) -> Self {
        Self {
            offset: self.offset + (other.offset - self.offset) * share,
            drift: self.drift + (other.drift - self.drift) * share,
        }
    }
}

/// A line must pass above (`sign` 1) or below (`sign` −1) this point.
#[derive(Clone, Copy)]
struct Limit {
    elapsed: f64,
    gap: f64,
    sign: f64,
}

impl Limit {
    fn room(&self, line: Line) -> f64 {
        self.sign * (line.at(self.elapsed) - self.gap)
    }

    fn clip(&self, corners: &[Line]) -> Vec<Line> {
        let mut kept = Vec::with_capacity(corners.len() + 1);
        for (from, to) in edges(corners) {
            let (here, there) = (self.room(from), self.room(to));
            if here >= 0.0 {
                kept.push(from);
            }
            if here * there < 0.0 {
                kept.push(from.towards(to, here / (here - there)));
            }
        }
        kept
    }
}

fn edges(corners: &[Line]) -> impl Iterator<Item = (Line, Line)> {
    corners.iter().copied().zip(corners.iter().copied().cycle().skip(1))
}

fn extent(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, f64::NEG_INFINITY), |(low, high), value| (low.min(value), high.max(value)))
}

fn since(time: u64, origin: u64) -> f64 {
    time.wrapping_sub(origin) as i64 as f64
}

/// A box that holds all the lines that are left, for a short stretch of device time. Most limits lie clear of it.
#[derive(Clone, Copy)]
struct Band {
    elapsed: (f64, f64),
    gap: (f64, f64),
}

impl Band {
    const NS: f64 = 1e6;

    fn after(start: f64, corners: &[Line]) -> Self {
        let elapsed = (start, start + Self::NS);
        Self {
            elapsed,
            gap: extent(corners.iter().flat_map(|line| [line.at(elapsed.0), line.at(elapsed.1)])),
        }
    }

    fn covers(&self, limit: &Limit) -> bool {
        (self.elapsed.0..=self.elapsed.1).contains(&limit.elapsed)
    }

    fn is_clear_of(&self, limit: &Limit) -> bool {
        self.covers(limit) && if limit.sign > 0.0 { limit.gap < self.gap.0 } else { limit.gap > self.gap.1 }
    }
}

struct Segment {
    device_origin: u64,
    host_origin: u64,
    /// How long after its enqueue call a command may be stamped as queued.
    slack: f64,
    corners: Vec<Line>,
    band: Option<Band>,
    /// The device times seen, from the origin.
    span: (f64, f64),
    announced: Line,
    count: u64,
}

impl Segment {
    fn start(first: &Observation, slack: f64, drift: f64) -> Option<Self> {
        let latest = since(first.learned, first.before).max(1.0);
        let corners = [(0.0, -drift), (latest, -drift), (latest, drift), (0.0, drift)];
        let mut segment = Self {
            device_origin: first.queued,
            host_origin: first.before,
            slack,
            corners: corners.map(|(offset, drift)| Line { offset, drift }).into(),
            band: None,
            span: (0.0, 0.0),
            announced: Line::default(),
            count: 0,
        };
        segment.narrow(&segment.limits(first)).then_some(segment)
    }

    fn limits(&self, seen: &Observation) -> [Limit; 3] {
        let limit = |device, host, slack: f64, sign| {
            let elapsed = since(device, self.device_origin);
            Limit { elapsed, gap: since(host, self.host_origin) + slack - elapsed, sign }
        };
        [
            limit(seen.queued, seen.before, 0.0, 1.0),
            limit(seen.queued, seen.after, self.slack, -1.0),
            limit(seen.end, seen.learned, 0.0, -1.0),
        ]
    }

    /// Changes nothing, and gives false, if no line would be left.
    fn narrow(&mut self, limits: &[Limit; 3]) -> bool {
        self.band.take_if(|band| !band.covers(&limits[0]));
        let band = self.band.get_or_insert_with(|| Band::after(limits[0].elapsed, &self.corners));
        let cuts = |limit: &Limit| {
            !band.is_clear_of(limit) && self.corners.iter().any(|&corner| limit.room(corner) < 0.0)
        };
        if limits.iter().any(cuts) {
            let corners = limits.iter().fold(self.corners.clone(), |corners, limit| limit.clip(&corners));
            if corners.is_empty() {
                return false;
            }
            (self.corners, self.band) = (corners, None);
        }
        self.span = (self.span.0.min(limits[0].elapsed), self.span.1.max(limits[2].elapsed));
        self.count += 1;
        true
    }

    /// The middle of the region, except that a drift is not made up while the commands allow none:
    /// durations then stay exactly as the device gave them.
    fn middle(&self) -> Line {
        let (low, high) = extent(self.corners.iter().map(|corner| corner.drift));
        let margin = DRIFT_MARGIN.min((high - low) / 2.0);
        let drift = 0f64.max(low + margin).min(high - margin);
        let crossings = edges(&self.corners).filter_map(|(from, to)| {
            let share =
                if from.drift == drift { 0.0 } else { (drift - from.drift) / (to.drift - from.drift) };
            (0.0..=1.0).contains(&share).then(|| from.towards(to, share).offset)
        });
        let (first, last) = extent(crossings);
        if first <= last { Line { offset: (first + last) / 2.0, drift } } else { self.corners[0] }
    }

    fn fit(&self) -> Fit {
        let line = self.middle();
        let differences = |corner: &Line| [self.span.0, self.span.1].map(|at| corner.at(at) - line.at(at));
        let error = self.corners.iter().flat_map(differences).map(f64::abs).fold(0.0, f64::max);
        Fit {
            device_ns: self.device_origin,
            host_ns: self.host_origin.saturating_add_signed(line.offset.round() as i64),
            drift: line.drift,
            error_ns: error.ceil() as u64,
        }
    }

    fn announce(&mut self) -> Fit {
        self.announced = self.middle();
        self.fit()
    }
}

/// One device's clock.
#[derive(Default)]
pub struct DeviceClock {
    segment: Option<Segment>,
    /// How often the limits have been doubled, for drivers that stamp late or tick at the wrong rate.
    leniency: i32,
}

impl DeviceClock {
    /// Takes one command. The fits announced so far always explain every command that was not impossible.
    pub fn observe(&mut self, seen: &Observation) -> Update {
        let mut leniency = self.leniency;
        if let Some(segment) = &mut self.segment {
            let age = seen.before.saturating_sub(segment.host_origin);
            if age > SEGMENT_NS || segment.corners.len() > MOST_CORNERS {
                leniency = (leniency - 1).max(0);
            } else {
                let limits = segment.limits(seen);
                if segment.narrow(&limits) {
                    let broken = limits.iter().any(|limit| limit.room(segment.announced) < 0.0);
                    let due = broken || segment.count.is_power_of_two();
                    return if due { Update::Revised(segment.announce()) } else { Update::Holds };
                }
                leniency = (leniency + i32::from(age < YOUNG_NS)).min(40);
            }
        }
        let doubled = 2f64.powi(leniency);
        let slack = (FIRST_SLACK_NS * (doubled - 1.0)).min(MOST_SLACK_NS);
        let Some(mut segment) = Segment::start(seen, slack, (USUAL_DRIFT * doubled).min(WIDEST_DRIFT)) else {
            return Update::Impossible;
        };
        self.leniency = leniency;
        let fit = segment.announce();
        Update::Started { closed: self.segment.replace(segment).map(|old| old.fit()), fit }
    }

    /// The best fit of the open segment.
    pub fn fit(&self) -> Option<Fit> {
        self.segment.as_ref().map(Segment::fit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEVICE_START: u64 = 7_000_000_000_000_000;

    /// Commands of 20 µs, `step` apart, whose queued stamps come `late` after a point in their calls.
    /// Gives each with its true queued time.
    fn commands(count: u64, step: u64, late: u64, device: impl Fn(u64) -> u64) -> Vec<(Observation, u64)> {
        let mut random = fastrand::Rng::with_seed(7);
        let command = |i| {
            let before = 1_000_000 + i * step;
            let stamped = before + random.u64(200..3_000);
            let after = stamped + random.u64(200..3_000);
            let queued = stamped + random.u64(0..=late);
            let learned = queued + 20_000 + random.u64(2_000..30_000);
            (
                Observation { before, after, learned, queued: device(queued), end: device(queued + 20_000) },
                queued,
            )
        };
        (0..count).map(command).collect()
    }

    fn drifting(ppm: f64) -> impl Fn(u64) -> u64 {
        move |host| DEVICE_START + host + (host as f64 * ppm * 1e-6) as u64
    }

    fn convert(fit: &Fit, device: u64) -> u64 {
        let elapsed = since(device, fit.device_ns);
        fit.host_ns.saturating_add_signed((elapsed * (1.0 + fit.drift)).round() as i64)
    }

    /// Checks the fits as a reader of a file that was cut short would have them, and gives them.
    fn check(commands: &[(Observation, u64)], truth_within_error: bool) -> Vec<Fit> {
        let (mut clock, mut fits, mut owners) = (DeviceClock::default(), Vec::new(), Vec::new());
        for (seen, _) in commands {
            match clock.observe(seen) {
                Update::Holds => {}
                Update::Revised(fit) => *fits.last_mut().unwrap() = fit,
                Update::Started { closed, fit } => {
                    fits.pop();
                    fits.extend(closed.into_iter().chain([fit]));
                }
                Update::Impossible => panic!("{seen:?} is possible"),
            }
            owners.push(fits.len() - 1);
            assert!(clock.segment.as_ref().unwrap().corners.len() <= MOST_CORNERS + 3);
        }
        for ((seen, truth), owner) in commands.iter().zip(owners) {
            let fit = &fits[owner];
            let queued = convert(fit, seen.queued);
            assert!(
                queued + 1 >= seen.before && convert(fit, seen.end) <= seen.learned + 1,
                "{seen:?} {fit:?}"
            );
            assert!(!truth_within_error || queued.abs_diff(*truth) <= fit.error_ns + 2, "{seen:?} {fit:?}");
        }
        fits
    }

    #[test]
    fn an_offset_clock_that_drifts_200_ppm_is_found() {
        let fits = check(&commands(20_000, 100_000, 0, drifting(200.0)), true);
        assert_eq!(fits.len(), 1);
        assert!((fits[0].drift * 1e6 + 200.0).abs() < 1.0 && fits[0].error_ns < 600, "{fits:?}");
    }

    #[test]
    fn a_few_commands_keep_the_durations_that_the_device_gave() {
        assert_eq!(check(&commands(3, 100_000, 0, drifting(0.0)), true)[0].drift, 0.0);
    }

    #[test]
    fn a_long_run_with_a_wandering_clock_is_refitted() {
        let wandering = |host: u64| DEVICE_START + host + (5e5 * (1.0 + (host as f64 / 3e11).sin())) as u64;
        let fits = check(&commands(360_000, 10_000_000, 0, wandering), false);
        assert!((355..400).contains(&fits.len()), "{}", fits.len());
        assert!(fits.iter().all(|fit| fit.error_ns < 5_000));
    }

    #[test]
    fn a_clock_that_jumps_gets_a_new_segment() {
        let jumping = |host| DEVICE_START + host - if host > 1_000_990_000 { 1 << 36 } else { 0 };
        assert_eq!(check(&commands(20_000, 100_000, 0, jumping), true).len(), 2);
    }

    #[test]
    fn drivers_that_stamp_late_or_tick_at_the_wrong_rate_need_few_segments() {
        assert!(check(&commands(20_000, 400_000, 200_000, drifting(50.0)), false).len() < 16);
        assert!(check(&commands(20_000, 400_000, 0, drifting(40_000.0)), false).len() < 16);
    }

    #[test]
    fn a_command_longer_than_the_host_saw_is_refused_and_harms_nothing() {
        let mut clock = DeviceClock::default();
        let seen = Observation { before: 1_000, after: 2_000, learned: 9_000, queued: 50, end: 5_050 };
        clock.observe(&seen);
        let fit = clock.fit();
        assert_eq!(clock.observe(&Observation { end: 90_000, ..seen }), Update::Impossible);
        assert_eq!(clock.fit(), fit);
    }

    #[test]
    fn any_numbers_at_all_are_survived() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut clock = DeviceClock::default();
        for _ in 0..20_000 {
            let [before, after, learned, queued, end] = [(); 5].map(|()| random.u64(..) >> random.u32(0..64));
            clock.observe(&Observation { before, after, learned, queued, end });
            assert!(clock.fit().is_none_or(|fit| fit.drift.abs() <= WIDEST_DRIFT));
        }
    }
}

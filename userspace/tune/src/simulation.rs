//! Tests the searches and the tuner on simulated programs: 10 regions in a loop, on 48 cores.
//!
//! Six of the regions have curves that the default search's model cannot express, each region's time depends
//! on the team before it, and every measurement is noisy. The optimum is exact, so errors are too.

use std::convert::Infallible;
use std::time::Duration;

use super::*;
use crate::search::firefly::{Firefly, Swarm};
use crate::search::{Dimension, Observation, Search};
use crate::statistics::median;

const CORES: u32 = 48;
const REGIONS: usize = 10;
/// How near the optimum counts as having reached it.
const NEAR: f64 = 1.03;
/// A search that has not arrived by then is counted as if it just had.
const GIVE_UP: u32 = 600;

struct Region {
    /// The time at each thread count from 1.
    seconds: Vec<f64>,
    /// Resizing the team: a fixed part, and one for each thread started.
    resize: (f64, f64),
    /// The slowdown when no thread finds its data in its cache.
    cold: f64,
    /// The slowdown from the lower clock speed that a full team leaves behind.
    hot: f64,
}

impl Region {
    fn new(shape: usize, random: &mut fastrand::Rng) -> Self {
        let mut between = |low: f64, high: f64| low + (high - low) * random.f64();
        let (knee, strength, blocks) = (between(4.0, 30.0), between(0.3, 1.0), between(50.0, 100.0).floor());
        let curve = |p: f64| match shape {
            // Amdahl's law, then a cost for each thread: the model's own shapes.
            0 | 1 => 0.01 * strength + 1.0 / p,
            2 | 3 => 1.0 / p + p / (knee * knee),
            // A lock whose cost grows with the square of the team.
            4 => 1.0 / p + p * p / (2.0 * knee.powi(3)),
            // Memory bandwidth runs out, and more threads then only evict each other's lines.
            5 => 1.0 / p.min(knee) * (1.0 + 0.02 * strength * (p - knee).max(0.0)),
            // The team spills onto the second socket.
            6 => (0.02 + 1.0 / p) * if p > 24.0 { 1.4 + strength } else { 1.0 },
            // A few equal blocks, shared out unevenly.
            7 => (blocks / p).ceil() / blocks + p * 2e-4,
            // The data fits in the caches from some team size on.
            8 => (if p < knee { 1.0 + strength } else { 1.0 }) / p + p * 2e-3,
            // Too little work to be worth waking a team for.
            _ => 1.0 / p + 0.5 * strength * p.ln(),
        };
        let mut seconds: Vec<_> = (1..=CORES).map(|p| curve(p.into())).collect();
        let best = between(0.3, 3.0);
        let scale = best / seconds.iter().copied().fold(f64::INFINITY, f64::min);
        seconds.iter_mut().for_each(|time| *time *= scale);
        let resize = (between(0.0, 0.08), between(0.0, 0.003));
        Self { seconds, resize, cold: between(0.0, 0.2), hot: between(0.0, 0.05) }
    }

    fn seconds(&self, before: u32, threads: u32) -> f64 {
        let (from, to) = (f64::from(before), f64::from(threads));
        let slowdown = 1.0 + self.cold * (to / from).ln().abs().tanh() + self.hot * from / f64::from(CORES);
        let resize =
            if before == threads { 0.0 } else { self.resize.0 + self.resize.1 * (to - from).max(0.0) };
        self.seconds[threads as usize - 1] * slowdown + resize
    }
}

struct Machine {
    regions: Vec<Region>,
    random: fastrand::Rng,
    /// A region whose results are wrong with a smaller team.
    fragile: Option<usize>,
    phases: Vec<Phase>,
    spent: f64,
}

impl Machine {
    const SERIAL: f64 = 0.5;

    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut shapes: Vec<_> = (0..REGIONS).collect();
        random.shuffle(&mut shapes);
        let regions = shapes.into_iter().map(|shape| Region::new(shape, &mut random)).collect();
        Self { regions, random, fragile: None, phases: Vec::new(), spent: 0.0 }
    }

    /// A program of regions that all take `curve`'s time, whatever ran before.
    fn uniform(seed: u64, regions: usize, curve: fn(f64) -> f64) -> Self {
        let seconds: Vec<_> = (1..=CORES).map(|p| curve(p.into())).collect();
        let region = |_| Region { seconds: seconds.clone(), resize: (0.0, 0.0), cold: 0.0, hot: 0.0 };
        Self { regions: (0..regions).map(region).collect(), ..Self::new(seed) }
    }

    fn before(&self, region: usize) -> usize {
        (region + self.regions.len() - 1) % self.regions.len()
    }

    fn region_seconds(&self, setting: &[u32]) -> Vec<f64> {
        (0..setting.len()).map(|at| self.regions[at].seconds(setting[self.before(at)], setting[at])).collect()
    }

    fn true_seconds(&self, setting: &[u32]) -> f64 {
        Self::SERIAL + self.region_seconds(setting).iter().sum::<f64>()
    }

    /// The least true time, by dynamic programming round the loop for each size of its last team.
    fn optimum(&self) -> f64 {
        let table = |region: &Region| -> Vec<Vec<f64>> {
            (1..=CORES).map(|to| (1..=CORES).map(|from| region.seconds(from, to)).collect()).collect()
        };
        let tables: Vec<_> = self.regions.iter().map(table).collect();
        let round = |last: usize| {
            let mut best: Vec<_> = tables[0].iter().map(|from| from[last]).collect();
            for table in &tables[1..] {
                let cheapest =
                    |from: &Vec<f64>| from.iter().zip(&best).fold(f64::MAX, |low, (a, b)| low.min(a + b));
                best = table.iter().map(cheapest).collect();
            }
            best[last]
        };
        Self::SERIAL + (0..CORES as usize).map(round).fold(f64::MAX, f64::min)
    }

    fn jitter(&mut self, deviation: f64) -> f64 {
        let normal = (0..12).map(|_| self.random.f64()).sum::<f64>() - 6.0;
        (deviation * normal).exp()
    }

    /// Each run is off by 1%, each region by 2% more, and one region in 30 is held up by as much as 30%.
    fn observe(&mut self, setting: &[u32]) -> Observation {
        let mut region_seconds = self.region_seconds(setting);
        let speed = self.jitter(0.01);
        for seconds in &mut region_seconds {
            let disturbance = if self.random.u32(..30) == 0 { 0.3 * self.random.f64() } else { 0.0 };
            *seconds *= speed * self.jitter(0.02) * (1.0 + disturbance);
        }
        let seconds = Self::SERIAL * speed + region_seconds.iter().sum::<f64>();
        let busy: f64 = region_seconds.iter().zip(setting).map(|(time, &p)| time * f64::from(p)).sum();
        self.spent += seconds;
        Observation { setting: setting.into(), seconds, energy: 60.0 * seconds + 5.0 * busy, region_seconds }
    }

    fn space(&self) -> Vec<Dimension> {
        let dimension =
            |at| Dimension { threads: CORES, instances: 1000, after: Some(self.before(at)), pinned: false };
        (0..self.regions.len()).map(dimension).collect()
    }

    /// The runs until `search` first tries a setting near `optimum`. That flatters it: it cannot know it has.
    fn runs_to_touch(&mut self, search: &mut dyn Search, optimum: f64) -> u32 {
        search.tell(self.observe(&[CORES; REGIONS]));
        for runs in 2..GIVE_UP {
            let Some(setting) = search.ask() else { break };
            search.tell(self.observe(&setting));
            if self.true_seconds(&setting) <= NEAR * optimum {
                return runs;
            }
        }
        GIVE_UP
    }

    fn tune(&mut self, options: Options) -> (Outcome, Vec<u32>) {
        let Ok(outcome) = tune(self, &options);
        let setting = outcome.choices.iter().map(|choice| choice.threads.unwrap_or(CORES)).collect();
        (outcome, setting)
    }
}

impl Program for Machine {
    type Error = Infallible;

    fn run(&mut self, trial: &Trial) -> Result<Measurement, Infallible> {
        let mut setting = vec![CORES; self.regions.len()];
        trial.threads.iter().for_each(|(key, threads)| setting[key.address as usize] = *threads);
        self.phases.push(trial.phase);
        let Observation { seconds, energy, region_seconds, .. } = self.observe(&setting);
        let key = |at: usize| RegionKey { address: at as u64, ..Default::default() };
        let region = |(at, seconds)| RegionTime {
            key: key(at),
            instances: 1000,
            seconds,
            default_threads: CORES,
            after: Some(key(self.before(at))),
            ..Default::default()
        };
        let regions = region_seconds.into_iter().enumerate().map(region).collect();
        let rejected = self.fragile.filter(|&at| setting[at] < CORES).map(|_| "wrong".into());
        Ok(Measurement { seconds, energy, regions, output: String::new(), rejected })
    }

    fn skips(&mut self, _: &RegionTime) -> bool {
        false
    }
}

/// The seeds of the programs to compare on. `WEFT_SIMULATED_PROGRAMS` asks for more.
fn programs() -> std::ops::Range<u64> {
    1000..1000 + std::env::var("WEFT_SIMULATED_PROGRAMS").map_or(8, |count| count.parse().unwrap())
}

#[test]
fn the_default_search_needs_a_third_of_fireflys_runs() {
    let others = [Method::Firefly, Method::FireflyLinear, Method::FireflyForest];
    let (mut runs, mut errors, mut spent) = (vec![Vec::new(); 4], Vec::new(), vec![Vec::new(); 4]);
    let mut searching = Vec::new();
    for seed in programs() {
        let mut machine = Machine::new(seed);
        let (optimum, default) = (machine.optimum(), machine.true_seconds(&[CORES; REGIONS]));
        // The default is judged strictly: by its final plan, and by all its runs, the confirming ones too.
        let (outcome, setting) = machine.tune(Options::default());
        errors.push(machine.true_seconds(&setting) / optimum);
        searching.push(machine.phases.iter().filter(|&&phase| phase != Phase::Confirm).count() as f64);
        runs[0].push(f64::from(outcome.runs));
        spent[0].push(machine.spent / default);
        for (at, method) in (1..).zip(others) {
            let mut machine = Machine::new(seed);
            let mut search = method.start(&machine.space(), Objective::Time, seed);
            runs[at].push(machine.runs_to_touch(&mut *search, optimum).into());
            spent[at].push(machine.spent / default);
        }
    }
    let worst = errors.iter().copied().fold(0.0, f64::max);
    let near = errors.iter().filter(|&&error| error <= NEAR).count();
    println!("Curves: near in {near}, at {:.4} of the optimum, {worst:.4} at worst", median(&errors));
    println!("Curves: {} runs before confirming", median(&searching));
    for (at, method) in [Method::Curves].iter().chain(&others).enumerate() {
        let arrived = runs[at].iter().filter(|&&runs| runs < GIVE_UP.into()).count();
        let (runs, spent) = (median(&runs[at]), median(&spent[at]));
        println!("{method:?}: {runs} runs, as long as {spent:.0} default runs; {arrived} ended in time");
    }
    assert!(worst <= NEAR, "{errors:?}");
    assert!(3.0 * median(&runs[0]) <= median(&runs[1]), "{runs:?}");
}

#[test]
#[ignore = "takes minutes; it shows that firefly's constants are the best of a grid"]
fn firefly_has_its_best_constants() {
    let optima: Vec<_> = (0..64).map(|seed| Machine::new(seed).optimum()).collect();
    let score = |swarm: Swarm| -> u32 {
        let runs = |(seed, &optimum): (u64, &f64)| {
            let mut machine = Machine::new(seed);
            let mut search = Firefly::new(&machine.space(), Objective::Time, None, seed, swarm);
            machine.runs_to_touch(&mut search, optimum)
        };
        (0..).zip(&optima).map(runs).sum()
    };
    let mut all = Vec::new();
    for size in [6, 10, 16] {
        for attraction in [0.2, 0.4, 0.8] {
            for absorption in [1.0, 10.0] {
                for step in [0.3, 0.6, 1.0] {
                    for cooling in [0.9, 0.95, 0.98] {
                        let swarm = Swarm { size, attraction, absorption, step, cooling };
                        all.push((score(swarm), swarm));
                    }
                }
            }
        }
    }
    all.sort_by_key(|(score, _)| *score);
    assert!(score(Swarm::BEST) <= all[0].0, "{:?}", &all[..5]);
}

#[test]
fn a_program_that_scales_is_left_alone() {
    let (outcome, setting) = Machine::uniform(1, 3, |p| 0.1 + 48.0 / p).tune(Options::default());
    assert_eq!((outcome.conclusion, setting), (Conclusion::DefaultIsBest, vec![CORES; 3]));
}

#[test]
fn noise_is_rarely_taken_for_a_gain() {
    let options = Options { method: Method::Firefly, runs: Some(40), ..Default::default() };
    let gains = (0..200).filter(|&seed| {
        let (outcome, setting) = Machine::uniform(seed, 1, |_| 10.0).tune(options.clone());
        let gain = matches!(outcome.conclusion, Conclusion::Gain { .. });
        assert_eq!(gain, setting != [CORES]);
        gain
    });
    assert!(gains.count() <= 4);
}

#[test]
fn each_objective_has_its_own_best() {
    // With 60 W idle and 5 W a thread, the three costs are least at 48, about 8, and about 21 threads.
    let best = |objective| {
        Machine::uniform(1, 1, |p| 20.0 + 100.0 / p).tune(Options { objective, ..Default::default() }).1[0]
    };
    let (time, energy, both) = (best(Objective::Time), best(Objective::Energy), best(Objective::EnergyDelay));
    assert!(
        time == CORES && (5..=11).contains(&energy) && (12..=24).contains(&both),
        "{time} {energy} {both}"
    );
}

#[test]
fn a_region_that_gives_wrong_results_keeps_its_default() {
    for method in [Method::Curves, Method::Firefly, Method::FireflyLinear, Method::FireflyForest] {
        let mut machine = Machine { fragile: Some(2), ..Machine::uniform(1, 4, |p| 1.0 / p + p / 16.0) };
        let (outcome, setting) = machine.tune(Options { method, runs: Some(70), ..Default::default() });
        assert_eq!(outcome.choices[2].why, Why::Unsafe("wrong".into()));
        let changed: Vec<_> = setting.iter().map(|&threads| threads < CORES).collect();
        assert_eq!(changed, [true, true, false, true], "{method:?}");
    }
}

#[test]
fn limits_hold_and_leave_room_to_confirm() {
    let contended = || Machine::uniform(1, 2, |p| 1.0 / p + p / 16.0);
    for runs in [MIN_RUNS, 11, 20] {
        let (outcome, _) = contended().tune(Options { runs: Some(runs), ..Default::default() });
        assert!(outcome.runs <= runs && matches!(outcome.conclusion, Conclusion::Gain { .. }), "{outcome:?}");
    }
    for (seconds, gain) in [(20, false), (70, true)] {
        let mut machine = contended();
        let (outcome, _) =
            machine.tune(Options { time: Some(Duration::from_secs(seconds)), ..Default::default() });
        assert!((gain || outcome.limited) && machine.spent <= seconds as f64, "{outcome:?}");
        assert_eq!(outcome.conclusion != Conclusion::OutOfRuns, gain);
    }
}

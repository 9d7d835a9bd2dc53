//! Runs variants in alternation, so that a change in the machine's speed hits them all alike.

use std::fmt;

use anyhow::{Context, Result};

/// The settings of one run of the benchmarks.
pub struct Bench {
    pub rounds: u32,
    /// Topics should use small inputs.
    pub quick: bool,
    /// The user's own shell commands.
    pub jobs: Vec<String>,
}

/// One way to do the thing measured.
pub struct Variant<'a> {
    name: String,
    measure: Box<dyn FnMut() -> Result<f64> + 'a>,
}

impl<'a> Variant<'a> {
    /// `measure` does it once, and returns the figure.
    pub fn new(name: impl Into<String>, measure: impl FnMut() -> Result<f64> + 'a) -> Self {
        Self { name: name.into(), measure: Box::new(measure) }
    }
}

/// One figure for each round. It prints as the median and the range.
#[derive(Clone, Debug, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    /// The lowest figure, which the machine's other work has raised least.
    pub fn best(&self) -> f64 {
        self.0.iter().copied().fold(f64::INFINITY, f64::min)
    }

    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
    }

    /// Combines the figures of the same round, as for a ratio or a difference.
    pub fn with(&self, other: &Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(&own, &other)| combine(own, other)).collect())
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let median = self.median();
        let [low, high] = [f64::min, f64::max].map(|pick| self.0.iter().copied().fold(median, pick));
        let places = (3.0 - median.abs().log10().floor()).clamp(0.0, 6.0) as usize;
        out.pad(&format!("{median:.places$} ({low:.places$} to {high:.places$})"))
    }
}

impl Bench {
    /// Measures each variant once a round, and prints its figures and their ratios to the first variant's.
    /// Returns the figures in the variants' order.
    pub fn compare(&self, title: &str, unit: &str, mut variants: Vec<Variant>) -> Result<Vec<Samples>> {
        let count = variants.len();
        let mut samples = vec![Samples::default(); count];
        for round in 0..self.rounds as usize {
            // Each round starts with another variant, so that none always finds the caches cold.
            for index in (0..count).map(|step| (round + step) % count) {
                let Variant { name, measure } = &mut variants[index];
                samples[index].0.push(measure().with_context(|| format!("{title}, {name}"))?);
            }
        }
        println!("\n{title}: {unit}, median (range) of {} rounds", self.rounds);
        let width = variants.iter().map(|variant| variant.name.len()).max().unwrap_or(0);
        for (index, (variant, own)) in variants.iter().zip(&samples).enumerate() {
            match index {
                0 => println!("  {:width$}  {own}", variant.name),
                _ => {
                    let (best, paired) =
                        (own.best() / samples[0].best(), own.with(&samples[0], |a, b| a / b));
                    println!("  {:width$}  {own:32}  x {best:.3} at best, x {paired} by round", variant.name)
                }
            }
        }
        Ok(samples)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn variants_take_turns_and_ratios_pair_the_rounds() {
        let order = RefCell::new(String::new());
        let variant = |name: &'static str, figures: [f64; 3]| {
            let (order, mut figures) = (&order, figures.into_iter());
            Variant::new(name, move || {
                order.borrow_mut().push_str(name);
                figures.next().context("too many rounds")
            })
        };
        let variants = vec![variant("a", [1.0, 10.0, 4.0]), variant("b", [2.0, 30.0, 4.0])];
        let samples =
            Bench { rounds: 3, quick: false, jobs: Vec::new() }.compare("test", "s", variants).unwrap();
        assert_eq!(*order.borrow(), "abbaab");
        assert_eq!(samples[1].with(&samples[0], |b, a| b / a).to_string(), "2.000 (1.000 to 3.000)");
    }
}

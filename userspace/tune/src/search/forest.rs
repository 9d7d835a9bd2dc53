//! A random forest that predicts a run's cost from its thread counts.

use super::firefly::Model;

const TREES: usize = 16;
/// A node with this many runs or fewer is a leaf.
const LEAF: usize = 3;

enum Tree {
    Leaf(f64),
    Split { region: usize, at_most: u32, sides: Box<[Tree; 2]> },
}

impl Tree {
    fn grow(runs: &mut [(&[u32], f64)], random: &mut fastrand::Rng) -> Self {
        let (count, total) = (runs.len(), runs.iter().map(|(_, cost)| cost).sum::<f64>());
        let mut best: Option<(f64, usize, usize)> = None;
        let regions = if count > LEAF { runs[0].0.len() } else { 0 };
        for region in random.choose_multiple(0..regions, regions.div_ceil(2)) {
            runs.sort_unstable_by_key(|(setting, _)| setting[region]);
            let mut low = 0.0;
            for split in 1..count {
                low += runs[split - 1].1;
                // The split with the least squared error has the most of this.
                let score = low * low / split as f64 + (total - low).powi(2) / (count - split) as f64;
                if runs[split - 1].0[region] < runs[split].0[region] && best.is_none_or(|best| score > best.0)
                {
                    best = Some((score, region, split));
                }
            }
        }
        let Some((_, region, split)) = best else { return Self::Leaf(total / count as f64) };
        runs.sort_unstable_by_key(|(setting, _)| setting[region]);
        let at_most = runs[split - 1].0[region].midpoint(runs[split].0[region]);
        let (low, high) = runs.split_at_mut(split);
        Self::Split { region, at_most, sides: Box::new([Self::grow(low, random), Self::grow(high, random)]) }
    }

    fn predict(&self, setting: &[u32]) -> f64 {
        match self {
            Self::Leaf(value) => *value,
            Self::Split { region, at_most, sides } => {
                sides[usize::from(setting[*region] > *at_most)].predict(setting)
            }
        }
    }
}

/// Fits the cost's logarithm, so that the slowest runs do not take every split.
pub fn fit(runs: &[(&[u32], f64)], random: &mut fastrand::Rng) -> Model {
    let tree = |_| {
        let draws = runs.iter().map(|_| runs[random.usize(..runs.len())]);
        let mut sample: Vec<_> = draws.map(|(setting, cost)| (setting, cost.max(1e-12).ln())).collect();
        Tree::grow(&mut sample, random)
    };
    let trees: Vec<_> = (0..TREES).map(tree).collect();
    Box::new(move |setting| {
        (trees.iter().map(|tree| tree.predict(setting)).sum::<f64>() / TREES as f64).exp()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_a_cliff() {
        let settings: Vec<_> = (1..=16).flat_map(|a| (1..=8).map(move |b| [3 * a, 6 * b])).collect();
        let runs: Vec<_> = settings.iter().map(|at| (&at[..], if at[0] > 24 { 2.0 } else { 1.0 })).collect();
        let model = fit(&runs, &mut fastrand::Rng::with_seed(0));
        assert!(model(&[20, 7]) < 1.1 && model(&[31, 7]) > 1.8);
    }
}

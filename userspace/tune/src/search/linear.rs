//! Linear regression of a run's cost on each region's thread count p and on 1/p.

use super::firefly::Model;
use crate::algebra::{Cholesky, dot};

/// Keeps the fit defined while there are fewer runs than terms.
const RIDGE: f64 = 1e-3;

fn terms(setting: &[u32]) -> Vec<f64> {
    setting.iter().flat_map(|&threads| [f64::from(threads), 1.0 / f64::from(threads)]).chain([1.0]).collect()
}

/// Minimises the relative error, so that the slowest runs do not decide the fit.
pub fn fit(runs: &[(&[u32], f64)], _: &mut fastrand::Rng) -> Model {
    let rows: Vec<_> = runs.iter().map(|(setting, cost)| (terms(setting), cost.max(1e-12))).collect();
    let count = rows.first().map_or(0, |(terms, _)| terms.len());
    let column = |term: usize| rows.iter().map(|(terms, cost)| terms[term] / cost).collect();
    let columns: Vec<Vec<f64>> = (0..count).map(column).collect();
    let ridge = |i: usize, j: usize| if i == j && i + 1 < count { 1.0 + RIDGE } else { 1.0 };
    let weights = Cholesky::new(count, |i, j| dot(&columns[i], &columns[j]) * ridge(i, j))
        .map_or_else(Vec::new, |matrix| matrix.solve(columns.iter().map(|column| column.iter().sum())));
    Box::new(move |setting| dot(&terms(setting), &weights))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn predicts_a_setting_that_was_not_run() {
        let cost = |setting: &[u32]| 1.0 + 24.0 / f64::from(setting[0]) + 0.5 * f64::from(setting[1]);
        let settings: Vec<_> = [1, 2, 8, 16].iter().flat_map(|&a| [1, 3, 16].map(|b| [a, b])).collect();
        let runs: Vec<_> = settings.iter().map(|setting| (&setting[..], cost(setting))).collect();
        let predicted = fit(&runs, &mut fastrand::Rng::with_seed(0))(&[4, 8]);
        assert!((predicted - 11.0).abs() < 0.2, "{predicted}");
    }
}

//! Tells a real difference between two sets of runs from noise.

use std::f64::consts::FRAC_PI_2;

/// The mean, or 0 of nothing.
pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len().max(1) as f64
}

/// The sample variance, or 0 of fewer than two values.
pub fn variance(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (values.len().max(2) - 1) as f64
}

/// The median, or 0 of nothing.
pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let count = sorted.len();
    if count == 0 { 0.0 } else { (sorted[(count - 1) / 2] + sorted[count / 2]) / 2.0 }
}

/// The chance that noise alone puts `low` this far below `high`.
///
/// Welch's test decides a clear case in three runs, but one disturbed run blinds it. The rank test needs
/// more runs and ignores how far out that one lies. Taking the better of two doubles the chance.
pub fn chance_of_being_lower(low: &[f64], high: &[f64]) -> f64 {
    (2.0 * welch(low, high).min(rank_sum(low, high))).min(1.0)
}

/// Welch's one-sided test. It works on logarithms, because timing noise is proportional.
fn welch(low: &[f64], high: &[f64]) -> f64 {
    if low.len() < 2 || high.len() < 2 {
        return 1.0;
    }
    let [(low, low_error, low_count), (high, high_error, high_count)] = [low, high].map(|values| {
        let logs: Vec<_> = values.iter().map(|value| value.max(f64::MIN_POSITIVE).ln()).collect();
        let count = logs.len() as f64;
        // Equal readings show a coarse clock, not an absence of noise.
        (mean(&logs), variance(&logs).max(1e-8) / count, count)
    });
    let error = low_error + high_error;
    let freedom =
        error.powi(2) / (low_error.powi(2) / (low_count - 1.0) + high_error.powi(2) / (high_count - 1.0));
    student_tail((high - low) / error.sqrt(), (freedom as u32).max(1))
}

/// The chance that Student's t exceeds `t`, by the finite series for whole degrees of freedom.
fn student_tail(t: f64, freedom: u32) -> f64 {
    let angle = (t / f64::from(freedom).sqrt()).atan();
    let odd = freedom % 2 == 1;
    let (mut sum, mut term) = (0.0, if odd { angle.cos() } else { 1.0 });
    for power in (freedom % 2..freedom - 1).step_by(2) {
        sum += term;
        term *= angle.cos().powi(2) * f64::from(power + 1) / f64::from(power + 2);
    }
    let inside = if odd { (angle + angle.sin() * sum) / FRAC_PI_2 } else { angle.sin() * sum };
    (1.0 - inside) / 2.0
}

/// Mann and Whitney's exact one-sided test. A tie counts against `low`.
fn rank_sum(low: &[f64], high: &[f64]) -> f64 {
    let inversions: usize = low.iter().map(|low| high.iter().filter(|high| low >= high).count()).sum();
    // The orderings with u inversions are the coefficient of q^u in a Gaussian binomial.
    let mut orderings = vec![0.0; inversions + 1];
    orderings[0] = 1.0;
    for i in 1..=low.len() {
        let step = high.len() + i;
        (step..=inversions).rev().for_each(|u| orderings[u] -= orderings[u - step]);
        (i..=inversions).for_each(|u| orderings[u] += orderings[u - i]);
        orderings.iter_mut().for_each(|count| *count *= i as f64 / step as f64);
    }
    orderings.iter().sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn students_tail_matches_the_tables() {
        for (t, freedom, tail) in [(6.314, 1, 0.05), (6.965, 2, 0.01), (4.032, 5, 0.005), (2.228, 10, 0.025)]
        {
            assert!((student_tail(t, freedom) - tail).abs() < 2e-5, "{freedom}");
        }
        assert!((student_tail(-2.228, 10) - 0.975).abs() < 2e-5);
    }

    #[test]
    fn the_rank_test_counts_orderings() {
        let high = [10.0, 11.0, 12.0, 13.0, 14.0];
        assert!((rank_sum(&[1.0, 2.0, 3.0, 4.0, 5.0], &high) - 1.0 / 252.0).abs() < 1e-12);
        assert!((rank_sum(&[1.0, 2.0, 3.0, 4.0, 11.5], &high) - 4.0 / 252.0).abs() < 1e-12);
        assert!((rank_sum(&[20.0; 5], &high) - 1.0).abs() < 1e-12);
    }

    #[test]
    fn one_disturbed_run_does_not_hide_a_gain() {
        let high: Vec<_> = (0..10).map(|i| 1.0 + 0.003 * f64::from(i)).collect();
        let mut low: Vec<_> = high.iter().map(|time| time * 0.9).collect();
        low[4] = 5.0;
        assert!(welch(&low, &high) > 0.5);
        assert!(chance_of_being_lower(&low, &high) < 0.002);
    }
}

//! Predicts one region's time from its thread count and that of the region before it.
//!
//! A scaling curve gives the trend. A Gaussian process over what the curve misses bends it to cliffs and
//! plateaus, and says where it is unsure. Linear terms in the same process learn what resizing the team costs.

use crate::algebra::{Cholesky, dot};
use crate::scaling::Curve;
use crate::statistics::mean;

/// Misfits at two thread counts are alike while the logarithm of their ratio is below about this.
const REACH: f64 = 0.5;
/// The least misfit to expect, as a share of the curve.
const MISFIT: f64 = 0.08;
/// About what starting or waking some threads takes.
const RESIZE_SECONDS: f64 = 20e-6;

/// One run of the region.
pub struct Point {
    pub threads: u32,
    pub threads_before: u32,
    pub seconds: f64,
}

/// How a team changes: at all, by what share, and by how many new threads out of `limit`.
fn resize(before: u32, threads: u32, limit: usize) -> [f64; 3] {
    let (before, threads) = (f64::from(before), f64::from(threads));
    let growth = threads - before;
    [growth.abs().min(1.0), growth.abs() / threads.max(before), growth.max(0.0) / limit as f64]
}

pub struct RegionModel {
    /// The expected time at each thread count from 1, and its standard deviation.
    steady: Vec<(f64, f64)>,
    resize_costs: [f64; 3],
}

impl RegionModel {
    /// Fits counts up to `limit`. `noise` is the relative standard deviation of a measurement.
    pub fn fit(points: &[Point], limit: u32, instances: u64, noise: f64) -> Self {
        let limit = limit as usize;
        let shortest = points.iter().map(|point| point.seconds).reduce(f64::min).unwrap_or(0.0);
        let resize_variance = (instances as f64 * RESIZE_SECONDS).max(0.1 * shortest).min(shortest).powi(2);
        let resizes: Vec<_> = points.iter().map(|at| resize(at.threads_before, at.threads, limit)).collect();

        // A curve should not explain resizing, so fit it to runs without any where there are enough.
        let steady = points.iter().filter(|point| point.threads == point.threads_before);
        let mut curve = Curve::fit(steady.map(|point| (point.threads.into(), point.seconds)));
        let mut model = Self { steady: vec![(shortest, 0.0); limit], resize_costs: [0.0; 3] };
        if points.iter().all(|at| at.threads != at.threads_before || at.threads as usize == limit) {
            curve = Curve::fit(points.iter().map(|point| (point.threads.into(), point.seconds)));
        }
        for last_pass in [false, true] {
            let trend = |threads: u32| curve.at(threads.into());
            let misses: Vec<_> = points.iter().map(|point| point.seconds - trend(point.threads)).collect();
            let shares: Vec<_> =
                points.iter().zip(&misses).map(|(at, miss)| (miss / at.seconds).powi(2)).collect();
            let misfit = mean(&shares).sqrt().clamp(MISFIT, 0.3);
            let table: Vec<_> = (1..=limit as u32).map(|p| (misfit * trend(p), f64::from(p).ln())).collect();
            let alike = |a: u32, b: u32| {
                let ((size_a, log_a), (size_b, log_b)) = (table[a as usize - 1], table[b as usize - 1]);
                size_a * size_b * (-(log_a - log_b).abs() / REACH).exp()
            };
            let covariance = |i: usize, j: usize| {
                let own = if i == j { (noise * points[i].seconds).powi(2) } else { 0.0 };
                alike(points[i].threads, points[j].threads)
                    + resize_variance * dot(&resizes[i], &resizes[j])
                    + own
            };
            let Some(matrix) = Cholesky::new(points.len(), covariance) else { break };
            let weights = matrix.solve(misses);
            model.resize_costs = std::array::from_fn(|term| {
                resize_variance
                    * resizes.iter().zip(&weights).map(|(of, weight)| of[term] * weight).sum::<f64>()
            });
            if !last_pass {
                let steady = |(at, of): (&Point, &[f64; 3])| {
                    (
                        at.threads.into(),
                        at.seconds - dot(of, &model.resize_costs).clamp(0.0, 0.9 * at.seconds),
                    )
                };
                curve = Curve::fit(points.iter().zip(&resizes).map(steady));
                continue;
            }
            for (threads, slot) in (1..).zip(&mut model.steady) {
                let links: Vec<_> = points.iter().map(|point| alike(threads, point.threads)).collect();
                let expected = (trend(threads) + dot(&links, &weights)).max(0.1 * trend(threads));
                let known = matrix.whiten(links);
                *slot = (expected, (alike(threads, threads) - dot(&known, &known)).max(0.0).sqrt());
            }
        }
        model
    }

    /// The time with `threads` and no resizing, less `optimism` standard deviations.
    pub fn steady_seconds(&self, threads: u32, optimism: f64) -> f64 {
        let (expected, deviation) = self.steady[threads as usize - 1];
        expected - optimism * deviation
    }

    /// What it adds to follow a team of `before`.
    pub fn resize_seconds(&self, before: u32, threads: u32) -> f64 {
        if before == threads {
            return 0.0;
        }
        let ([a, b, c], [x, y, z]) = (resize(before, threads, self.steady.len()), self.resize_costs);
        (a * x + b * y + c * z).max(0.0)
    }
}

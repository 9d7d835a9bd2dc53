//! The scaling curve of a piece of parallel code.

use serde::Serialize;

use crate::algebra::fit_non_negative;

/// T(p) = serial + parallel / p + overhead · p, in the unit of the times that it was fitted to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Curve {
    /// What more workers do not shorten.
    #[serde(rename = "serial_ns")]
    pub serial: f64,
    /// The work that they share.
    #[serde(rename = "parallel_ns")]
    pub parallel: f64,
    /// What each of them adds.
    #[serde(rename = "overhead_ns")]
    pub overhead: f64,
}

impl Curve {
    /// The curve nearest to (workers, time) points, in relative terms.
    pub fn fit(points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        let rows: Vec<_> = points.into_iter().map(|(p, time)| ([1.0, 1.0 / p, p], time)).collect();
        let [serial, parallel, overhead] = fit_non_negative(&rows);
        Self { serial, parallel, overhead }
    }

    /// The time with this many workers.
    pub fn at(&self, workers: f64) -> f64 {
        self.serial + self.parallel / workers + self.overhead * workers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recovers_its_own_terms() {
        let truth = Curve { serial: 2.0, parallel: 96.0, overhead: 0.5 };
        let fit = Curve::fit([1.0, 3.0, 12.0, 48.0].map(|p| (p, truth.at(p))));
        let error = (fit.serial - 2.0).abs() + (fit.parallel - 96.0).abs() + (fit.overhead - 0.5).abs();
        assert!(error < 1e-8, "{fit:?}");
    }
}

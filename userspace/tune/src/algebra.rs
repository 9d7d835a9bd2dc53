//! The little linear algebra that the searches' models need.

/// The inner product.
pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// A symmetric, positive definite matrix, as the rows of its lower triangular factor L.
pub struct Cholesky(Vec<Vec<f64>>);

impl Cholesky {
    /// `None` if the matrix is singular, or nearly so.
    pub fn new(size: usize, entry: impl Fn(usize, usize) -> f64) -> Option<Self> {
        let mut factor = Self(Vec::with_capacity(size));
        for i in 0..size {
            let mut row = factor.whiten((0..i).map(|j| entry(i, j)));
            let diagonal = entry(i, i);
            let rest = diagonal - dot(&row, &row);
            row.push((rest > diagonal * 1e-10).then(|| rest.sqrt())?);
            factor.0.push(row);
        }
        Some(factor)
    }

    /// L⁻¹·b.
    pub fn whiten(&self, b: impl IntoIterator<Item = f64>) -> Vec<f64> {
        let mut x = Vec::with_capacity(self.0.len() + 1);
        for (row, b) in self.0.iter().zip(b) {
            x.push((b - dot(row, &x)) / row[x.len()]);
        }
        x
    }

    /// The x for which the matrix times x is `b`.
    pub fn solve(&self, b: impl IntoIterator<Item = f64>) -> Vec<f64> {
        let mut x = self.whiten(b);
        for (i, row) in self.0.iter().enumerate().rev() {
            x[i] /= row[i];
            for j in 0..i {
                x[j] -= row[j] * x[i];
            }
        }
        x
    }
}

/// The coefficients, none negative, with the least relative error in predicting each row's value.
///
/// It tries every subset of the few terms, and of equally good fits keeps the one with the earliest terms.
pub fn fit_non_negative<const N: usize>(rows: &[([f64; N], f64)]) -> [f64; N] {
    let scaled: Vec<_> = rows.iter().filter(|(_, y)| *y > 0.0).map(|(x, y)| x.map(|x| x / y)).collect();
    let gram: [[f64; N]; N] =
        std::array::from_fn(|i| std::array::from_fn(|j| scaled.iter().map(|x| x[i] * x[j]).sum()));
    let sums: [f64; N] = std::array::from_fn(|i| scaled.iter().map(|x| x[i]).sum());
    let (mut best, mut best_explained) = ([0.0; N], 0.0);
    for subset in 1..1_u32 << N {
        let terms: Vec<_> = (0..N).filter(|term| subset >> term & 1 == 1).collect();
        let Some(matrix) = Cholesky::new(terms.len(), |i, j| gram[terms[i]][terms[j]]) else { continue };
        let mut fit = [0.0; N];
        for (&term, value) in terms.iter().zip(matrix.solve(terms.iter().map(|&term| sums[term]))) {
            fit[term] = value;
        }
        let explained = dot(&fit, &sums);
        if fit.iter().all(|&value| value >= 0.0) && explained > best_explained + 1e-9 {
            (best, best_explained) = (fit, explained);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn solves_a_system_and_refuses_a_singular_one() {
        let matrix = [[4.0, 2.0, 0.0], [2.0, 5.0, 1.0], [0.0, 1.0, 3.0]];
        let x = Cholesky::new(3, |i, j| matrix[i][j]).unwrap().solve([8.0, 15.0, 11.0]);
        assert!(x.iter().zip([1.0, 2.0, 3.0]).all(|(x, want)| (x - want).abs() < 1e-12), "{x:?}");
        assert!(Cholesky::new(2, |_, _| 1.0).is_none());
    }

    #[test]
    fn a_term_that_would_be_negative_is_dropped() {
        let [constant, slope] = fit_non_negative(&[([1.0, 1.0], 4.0), ([1.0, 2.0], 2.0)]);
        assert_eq!(slope, 0.0);
        assert!((constant - 2.4).abs() < 1e-12);
    }
}

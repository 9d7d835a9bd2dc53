//! One value for each of several replays that run together, which the compiler turns into vector instructions.

use std::ops::{Add, Div, Mul, Sub};

/// Times are nanoseconds from the start of the run, which an `f64` holds exactly for 104 days.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Lanes<const N: usize>(pub [f64; N]);

impl<const N: usize> Lanes<N> {
    /// Before any time.
    pub const EARLIEST: Self = Self([f64::NEG_INFINITY; N]);

    #[inline(always)]
    pub fn splat(value: f64) -> Self {
        Self([value; N])
    }

    /// `to - from` in each.
    #[inline(always)]
    pub fn between(from: u64, to: u64) -> Self {
        Self::splat(to.wrapping_sub(from) as i64 as f64)
    }

    #[inline(always)]
    pub fn zip(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self(std::array::from_fn(|lane| combine(self.0[lane], other.0[lane])))
    }

    /// `f64::max` would also test for NaN.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        self.zip(other, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        self.zip(other, |a, b| if a < b { a } else { b })
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl<const N: usize> $name for Lanes<N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, f64::$method)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

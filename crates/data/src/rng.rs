use std::ops::Range;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng as _, SeedableRng};

/// A stream of random numbers that is the same on every machine and in every release.
///
/// The draws are defined here, on ChaCha8's raw output, because `rand` may change its own.
#[derive(Debug, Clone)]
pub struct Rng(ChaCha8Rng);

/// Keeps the streams for different jobs apart.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Purpose {
    Order = 1,
    Sample = 2,
    Batch = 3,
    Substitute = 4,
}

impl Rng {
    pub(crate) fn keyed(purpose: Purpose, seed: u64, epoch: u64, position: u64) -> Self {
        let mut key = [0; 32];
        for (bytes, word) in key.chunks_mut(8).zip([purpose as u64, seed, epoch, position]) {
            bytes.copy_from_slice(&word.to_le_bytes());
        }
        Self(ChaCha8Rng::from_seed(key))
    }

    /// A whole number in `0..bound`, or 0 if `bound` is 0.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.0.next_u64()) * bound as u128) >> 64) as usize
    }

    /// A number drawn evenly from `range`.
    pub fn uniform(&mut self, range: Range<f64>) -> f64 {
        let unit = (self.0.next_u64() >> 11) as f64 / (1_u64 << 53) as f64;
        range.start + unit * (range.end - range.start)
    }

    /// True with the given probability.
    pub fn chance(&mut self, probability: f64) -> bool {
        self.uniform(0.0..1.0) < probability
    }

    /// A draw from the standard normal distribution.
    pub fn normal(&mut self) -> f64 {
        let radius = (-2.0 * self.log_of_unit()).sqrt();
        radius * self.uniform(0.0..std::f64::consts::TAU).cos()
    }

    /// A draw from the beta distribution with both parameters `alpha`, or NaN unless that is above 0.
    pub fn beta(&mut self, alpha: f64) -> f64 {
        if !(alpha > 0.0 && alpha.is_finite()) {
            return f64::NAN;
        }
        let (first, second) = (self.log_of_gamma(alpha), self.log_of_gamma(alpha));
        1.0 / (1.0 + (second - first).exp())
    }

    /// Marsaglia and Tsang's method, in logarithms since a small shape would underflow.
    fn log_of_gamma(&mut self, shape: f64) -> f64 {
        let d = shape + 1.0 - 1.0 / 3.0;
        loop {
            let x = self.normal();
            let v = (1.0 + x / (9.0 * d).sqrt()).powi(3);
            if v > 0.0 && self.log_of_unit() < x * x / 2.0 + d * (1.0 - v + v.ln()) {
                return (d * v).ln() + self.log_of_unit() / shape;
            }
        }
    }

    fn log_of_unit(&mut self) -> f64 {
        (1.0 - self.uniform(0.0..1.0)).ln()
    }

    /// Replaces `bytes` with random ones.
    pub fn fill(&mut self, bytes: &mut [u8]) {
        self.0.fill_bytes(bytes);
    }

    /// Puts `items` in a random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

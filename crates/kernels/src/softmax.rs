//! The parts of a cross-entropy that touch every class.

use crate::Kernels;
use crate::exponential::exp;

/// The sums and maxima that are kept side by side.
const LANES: usize = 64;

/// Folds the values in [`LANES`] interleaved runs.
#[inline(always)]
fn in_lanes(values: &[f32], start: f32, step: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let ((whole, rest), mut lanes) = (values.as_chunks::<LANES>(), [start; LANES]);
    for values in whole {
        for at in 0..LANES {
            lanes[at] = step(lanes[at], values[at]);
        }
    }
    let mut last = lanes;
    for (lane, &value) in last.iter_mut().zip(rest) {
        *lane = step(*lane, value);
    }
    last
}

impl Kernels {
    /// Fills `probabilities`, and each row's largest value and sum of `exp(value - largest)`.
    pub fn softmax(self, logits: &[f32], totals: &mut [[f32; 2]], probabilities: &mut [f32]) {
        assert_eq!(logits.len(), probabilities.len());
        let larger = |most: f32, own: f32| if own > most { own } else { most };
        let classes = logits.len() / totals.len();
        let rows = logits.chunks_exact(classes).zip(probabilities.chunks_exact_mut(classes));
        self.vectorised(
            #[inline(always)]
            || {
                for ((logits, row), totals) in rows.zip(totals) {
                    let maxima = in_lanes(logits, f32::NEG_INFINITY, larger);
                    let largest = maxima.into_iter().fold(f32::NEG_INFINITY, larger);
                    for (own, logit) in row.iter_mut().zip(logits) {
                        *own = exp(logit - largest);
                    }
                    let sums = in_lanes(row, 0.0, |sum, own| sum + own);
                    let sum: f64 = sums.into_iter().map(f64::from).sum();
                    let scale = sum.recip() as f32;
                    row.iter_mut().for_each(|own| *own *= scale);
                    *totals = [largest, sum as f32];
                }
            },
        );
    }
}

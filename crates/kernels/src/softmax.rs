//! The parts of a cross-entropy that touch every class.

use std::f32::consts::LOG2_E;

use crate::Kernels;

/// The sums and maxima that are kept side by side.
const LANES: usize = 64;

/// For values up to 0, to within two units in the last place. Results below 2e-38 are 0.
#[inline(always)]
fn exp(power: f32) -> f32 {
    // Adding this rounds to a whole number, which the last bits then hold.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    // ln 2 in two parts, of which the first has few enough bits to be multiplied exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let rounded = power.mul_add(LOG2_E, ROUNDER);
    let twos = rounded - ROUNDER;
    let rest = twos.mul_add(-LN_2[1], twos.mul_add(-LN_2[0], power));
    let mut series = 1.0f32 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series.mul_add(rest, 1.0 / factorial);
    }
    let scale = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if power < -87.0 { 0.0 } else { series * scale }
}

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

#[test]
fn the_exponential_is_within_two_units_in_the_last_place() {
    for power in (0..87_000).map(|step| step as f32 / -1000.0) {
        let (found, exact) = (exp(power), f64::from(power).exp() as f32);
        assert!(found.to_bits().abs_diff(exact.to_bits()) <= 2, "exp({power}) is {found}");
    }
}

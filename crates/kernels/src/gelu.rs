//! GELU: a value times the normal distribution's probability of lying below it.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::Kernels;
use crate::exponential::exp;
use crate::product::pieces;

/// The normal density at 0.
const PEAK: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0;
/// The values that are processed at once, in two loops: the exponentials, and then the rest. A single
/// loop is slower, because its long dependency chain keeps the processor from overlapping iterations.
const PIECE: usize = 1024;

/// How the probability is computed.
#[derive(Debug, Clone, Copy)]
pub enum Gelu {
    /// From the error function.
    Exact,
    /// As torch's `approximate="tanh"`.
    Tanh,
}

trait Distribution {
    /// The argument of the exponential that `at` takes. It is never positive.
    fn exponent(value: f32) -> f32;
    /// The probability of lying below `value`, and the density there.
    fn at(value: f32, exponential: f32) -> [f32; 2];
}

/// By formula 7.1.26 of Abramowitz and Stegun.
struct Normal;

impl Distribution for Normal {
    #[inline(always)]
    fn exponent(value: f32) -> f32 {
        -0.5 * value * value
    }

    #[inline(always)]
    fn at(value: f32, exponential: f32) -> [f32; 2] {
        let ratio = value.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0).recip();
        let mut series = 0.5 * 1.061_405_4_f32;
        for coefficient in [-1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6] {
            series = series.mul_add(ratio, 0.5 * coefficient);
        }
        let tail = series * (ratio * exponential);
        [if value < 0.0 { tail } else { 1.0 - tail }, PEAK * exponential]
    }
}

/// `(1 + tanh(u)) / 2` is the sigmoid of `2 u`.
struct Sigmoid;

impl Sigmoid {
    const LINEAR: f32 = 4.0 * PEAK;
    const CUBIC: f32 = 0.044_715 * Self::LINEAR;
}

impl Distribution for Sigmoid {
    #[inline(always)]
    fn exponent(value: f32) -> f32 {
        -value.abs() * (value * value).mul_add(Self::CUBIC, Self::LINEAR)
    }

    #[inline(always)]
    fn at(value: f32, exponential: f32) -> [f32; 2] {
        let body = (1.0 + exponential).recip();
        let (tail, slope) =
            (exponential * body, (value * value).mul_add(3.0 * Self::CUBIC, Self::LINEAR));
        [if value < 0.0 { tail } else { body }, tail * body * slope]
    }
}

impl Kernels {
    /// Fills `result` with the output, or with the input's gradient if given the output's.
    pub fn gelu(self, form: Gelu, input: &[f32], gradient: Option<&[f32]>, result: &mut [f32]) {
        assert!(input.len() == result.len() && gradient.is_none_or(|own| own.len() == input.len()));
        self.vectorised(
            #[inline(always)]
            || {
                for piece in pieces(input.len(), PIECE) {
                    let gradient = gradient.map(|own| &own[piece.clone()]);
                    let (input, result) = (&input[piece.clone()], &mut result[piece]);
                    match form {
                        Gelu::Exact => fill::<Normal>(input, gradient, result),
                        Gelu::Tanh => fill::<Sigmoid>(input, gradient, result),
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn fill<D: Distribution>(input: &[f32], gradient: Option<&[f32]>, result: &mut [f32]) {
    for (result, &value) in result.iter_mut().zip(input) {
        *result = exp(D::exponent(value));
    }
    let places = result.iter_mut().zip(input);
    if let Some(gradient) = gradient {
        for ((result, &value), gradient) in places.zip(gradient) {
            let [probability, density] = D::at(value, *result);
            *result = gradient * value.mul_add(density, probability);
        }
    } else {
        for (result, &value) in places {
            *result = value * D::at(value, *result)[0];
        }
    }
}

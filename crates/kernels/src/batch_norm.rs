//! Batch norm in training, on values that lie with each pixel's channels together.

use crate::Kernels;
use crate::product::pieces;

/// The fewest values of a line, which is some whole pixels, so that few channels still fill vectors.
const LINE: usize = 256;
/// The lines that are added in `f32` before their sum goes into an `f64`.
const RUN: usize = 32;

/// Each method panics unless its slices have whole pixels, or one value for each channel.
#[derive(Debug, Clone, Copy)]
pub struct BatchNorm {
    kernels: Kernels,
    channels: usize,
    line: usize,
}

/// What the forward pass finds for each channel, and the backward pass needs.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Statistics {
    pub means: Vec<f32>,
    /// The biased ones.
    pub variances: Vec<f64>,
    inverse_deviations: Vec<f32>,
}

/// What has followed a batch norm. The backward pass takes its derivative along.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub enum Activation {
    None,
    Relu,
    Hardswish,
}

/// Gives `visit` each place of a line that starts at `first`, with the values of `maps` and `lines` there.
#[inline(always)]
fn along_line<const MAPS: usize, const LINES: usize>(
    first: usize,
    length: usize,
    (mut maps, mut lines): ([&[f32]; MAPS], [&[f32]; LINES]),
    mut visit: impl FnMut(usize, [f32; MAPS], [f32; LINES]),
) {
    maps.iter_mut().for_each(|own| *own = &own[first..][..length]);
    lines.iter_mut().for_each(|own| *own = &own[..length]);
    for at in 0..length {
        visit(
            at,
            std::array::from_fn(|own| maps[own][at]),
            std::array::from_fn(|own| lines[own][at]),
        );
    }
}

impl BatchNorm {
    /// For one or more `channels`.
    pub fn new(kernels: Kernels, channels: usize) -> Self {
        let mut lines = (1..).map(|pixels| pixels * channels);
        let line = lines.find(|&line| line >= LINE && (line % 16 == 0 || line >= 4 * LINE));
        Self { kernels, channels, line: line.unwrap_or(channels) }
    }

    /// Repeats the channels' values along a line.
    fn spread(&self, of_channel: impl Fn(usize) -> f32) -> Vec<f32> {
        Vec::from_iter((0..self.channels).map(of_channel)).repeat(self.line / self.channels)
    }

    /// Each channel's sums of two kinds of `terms`.
    fn sums<const MAPS: usize, const LINES: usize>(
        &self,
        given @ (maps, _): ([&[f32]; MAPS], [&[f32]; LINES]),
        terms: impl Fn([f32; MAPS], [f32; LINES]) -> [f32; 2],
    ) -> Vec<[f64; 2]> {
        assert!(maps[0].len().is_multiple_of(self.channels));
        let mut totals = [0, 1].map(|_| vec![0.0; self.line]);
        let mut sums = [0, 1].map(|_| vec![0.0; self.line]);
        self.kernels.vectorised(
            #[inline(always)]
            || {
                for (line, number) in pieces(maps[0].len(), self.line).zip(1..) {
                    let ([first, second], length) = (&mut sums, line.len());
                    let (first, second) = (&mut first[..length], &mut second[..length]);
                    along_line(
                        line.start,
                        length,
                        given,
                        #[inline(always)]
                        |at, values, constants| {
                            let terms = terms(values, constants);
                            (first[at], second[at]) = (first[at] + terms[0], second[at] + terms[1]);
                        },
                    );
                    if number % RUN == 0 || line.end == maps[0].len() {
                        for (totals, sums) in totals.iter_mut().zip(&mut sums) {
                            for (total, sum) in totals.iter_mut().zip(sums) {
                                *total += f64::from(std::mem::take(sum));
                            }
                        }
                    }
                }
            },
        );
        let of = |channel| {
            totals.each_ref().map(|own| own[channel..].iter().step_by(self.channels).sum())
        };
        (0..self.channels).map(of).collect()
    }

    fn fill<const MAPS: usize, const LINES: usize>(
        &self,
        given @ (maps, _): ([&[f32]; MAPS], [&[f32]; LINES]),
        result: &mut [f32],
        value: impl Fn([f32; MAPS], [f32; LINES]) -> f32,
    ) {
        assert_eq!(maps[0].len(), result.len());
        self.kernels.vectorised(
            #[inline(always)]
            || {
                for (line, result) in result.chunks_mut(self.line).enumerate() {
                    along_line(
                        line * self.line,
                        result.len(),
                        given,
                        #[inline(always)]
                        |at, values, constants| result[at] = value(values, constants),
                    );
                }
            },
        );
    }

    /// The sums are around the means of the first pixels, so that large means cost no digits.
    pub fn statistics(&self, input: &[f32], epsilon: f64) -> Statistics {
        let (mut means, mut variances) = (vec![0.0; self.channels], vec![0.0; self.channels]);
        for values in [&input[..input.len().min(RUN * self.line)], input] {
            let (count, centres) =
                ((values.len() / self.channels) as f64, self.spread(|at| means[at]));
            let terms =
                |[value]: [f32; 1], [centre]: [f32; 1]| [value - centre, (value - centre).powi(2)];
            for (channel, [sum, squares]) in
                self.sums(([values], [&centres]), terms).iter().enumerate()
            {
                let shift = sum / count;
                means[channel] = (f64::from(means[channel]) + shift) as f32;
                variances[channel] = (squares / count - shift * shift).clamp(0.0, f64::INFINITY);
            }
        }
        let invert = |variance: &f64| (variance + epsilon).sqrt().recip() as f32;
        Statistics { inverse_deviations: variances.iter().map(invert).collect(), means, variances }
    }

    /// The lines of the means, the scales and the biases.
    fn constants(&self, statistics: &Statistics, [weights, biases]: [&[f32]; 2]) -> [Vec<f32>; 3] {
        [
            self.spread(|channel| statistics.means[channel]),
            self.spread(|channel| weights[channel] * statistics.inverse_deviations[channel]),
            self.spread(|channel| biases[channel]),
        ]
    }

    /// The forward pass. The `parameters` are the weights and the biases.
    pub fn output(
        &self,
        input: &[f32],
        statistics: &Statistics,
        parameters: [&[f32]; 2],
        output: &mut [f32],
    ) {
        let [means, scales, biases] = &self.constants(statistics, parameters);
        self.fill(
            ([input], [means, scales, biases]),
            output,
            #[inline(always)]
            |[input], [mean, scale, bias]| (input - mean).mul_add(scale, bias),
        );
    }

    /// Fills the gradients of the input, the weights and the biases.
    ///
    /// The `maps` are the input, and the gradient of the `activation`'s output.
    pub fn gradients(
        &self,
        maps: [&[f32]; 2],
        statistics: &Statistics,
        parameters: [&[f32]; 2],
        activation: Activation,
        results: [&mut [f32]; 3],
    ) {
        let given = (maps, statistics, parameters);
        match activation {
            Activation::None => self.gradients_through(given, results, |_, gradient| gradient),
            Activation::Relu => {
                self.gradients_through(
                    given,
                    results,
                    |output, gradient| {
                        if output <= 0.0 { 0.0 } else { gradient }
                    },
                )
            }
            Activation::Hardswish => self.gradients_through(given, results, |output, gradient| {
                let slope = if output >= 3.0 { 1.0 } else { output / 3.0 + 0.5 };
                if output <= -3.0 { 0.0 } else { gradient * slope }
            }),
        }
    }

    /// `back` gives the gradient of an output from the output, and the gradient that was given.
    fn gradients_through(
        &self,
        (maps, statistics, parameters): ([&[f32]; 2], &Statistics, [&[f32]; 2]),
        [of_input, of_weights, of_biases]: [&mut [f32]; 3],
        back: impl Fn(f32, f32) -> f32,
    ) {
        let [means, scales, biases] = &self.constants(statistics, parameters);
        let sums = self.sums(
            (maps, [means, scales, biases]),
            #[inline(always)]
            |[input, gradient], [mean, scale, bias]| {
                let gradient = back((input - mean).mul_add(scale, bias), gradient);
                [gradient, gradient * (input - mean)]
            },
        );
        let count = (of_input.len() / self.channels) as f64;
        let inverse = |channel: usize| f64::from(statistics.inverse_deviations[channel]);
        for (channel, [sum, moment]) in sums.iter().enumerate() {
            of_biases[channel] = *sum as f32;
            of_weights[channel] = (moment * inverse(channel)) as f32;
        }
        let shifts = &self.spread(|channel| (sums[channel][0] / count) as f32);
        let tilts =
            &self.spread(|channel| (-sums[channel][1] / count * inverse(channel).powi(2)) as f32);
        self.fill(
            (maps, [means, scales, biases, shifts, tilts]),
            of_input,
            #[inline(always)]
            |[input, gradient], [mean, scale, bias, shift, tilt]| {
                let gradient = back((input - mean).mul_add(scale, bias), gradient);
                (input - mean).mul_add(tilt, gradient - shift) * scale
            },
        );
    }
}

//! A convolution in which each channel has one filter of its own.
//!
//! Along each axis, an input, a tap and an output **meet**. Every pass adds up, for each position
//! in one of the three tensors, the products of the other two where they meet it.

use crate::{Axis, ConvShape, Kernels, Pass};

/// For each position along an axis of the result, the offsets of the two factors of each term.
type Terms = Vec<Vec<[usize; 2]>>;

#[derive(Debug, Clone)]
pub(crate) struct Depthwise {
    kernels: Kernels,
    shape: ConvShape,
    /// By pass, down and across.
    terms: [[Terms; 2]; 3],
}

/// The positions in the input, the filters and the output.
fn extents(axis: Axis) -> [usize; 3] {
    [axis.length, axis.taps, axis.outputs()]
}

/// `strides` are those of the input, the filters and the output.
fn terms_along(axis: Axis, strides: [usize; 3], result: usize) -> Terms {
    let mut terms = vec![Vec::new(); extents(axis)[result]];
    let factors = [[1, 2], [0, 2], [0, 1]][result];
    for output in 0..axis.outputs() {
        let (taps, first) = axis.reach(output);
        for meeting in (first..).zip(taps).map(|(input, tap)| [input, tap, output]) {
            terms[meeting[result]].push(factors.map(|own| meeting[own] * strides[own]));
        }
    }
    terms
}

fn transposed(values: &[f32], columns: usize) -> impl Iterator<Item = f32> {
    (0..columns).flat_map(move |column| values[column..].iter().step_by(columns).copied())
}

impl Depthwise {
    pub fn new(kernels: Kernels, shape: ConvShape) -> Self {
        let ([down, across], channels) = (shape.axes, shape.inputs);
        let terms = std::array::from_fn(|result| {
            [
                terms_along(down, extents(across).map(|width| width * channels), result),
                terms_along(across, [channels; 3], result),
            ]
        });
        Self { kernels, shape, terms }
    }

    pub fn run(&self, pass: Pass, [first, second]: [&[f32]; 2], result: &mut [f32]) {
        let (channels, [input, filters, output]) = (self.shape.inputs, self.shape.lengths());
        let [input, output] = [input, output].map(|length| length / self.shape.images);
        let by_tap = |by_channel| Vec::from_iter(transposed(by_channel, filters / channels));
        match pass {
            Pass::Output => {
                let filters = by_tap(second);
                for (input, output) in first.chunks(input).zip(result.chunks_mut(output)) {
                    self.one_image(pass, [input, &filters], output);
                }
            }
            Pass::InputGradient => {
                let filters = by_tap(first);
                for (input, output) in result.chunks_mut(input).zip(second.chunks(output)) {
                    self.one_image(pass, [&filters, output], input);
                }
            }
            Pass::FilterGradient => {
                let (mut sums, mut own) = (vec![0.0; filters], vec![0.0; filters]);
                for (input, output) in first.chunks(input).zip(second.chunks(output)) {
                    self.one_image(pass, [input, output], &mut own);
                    sums.iter_mut().zip(&own).for_each(|(sum, term)| *sum += term);
                }
                result.iter_mut().zip(transposed(&sums, channels)).for_each(|(to, sum)| *to = sum);
            }
        }
    }

    fn one_image(&self, pass: Pass, factors: [&[f32]; 2], result: &mut [f32]) {
        self.kernels.vectorised(
            #[inline(always)]
            || {
                let done = self.blocks::<128>(pass, factors, result, 0);
                // Every block goes through all terms, so the rest is taken in one.
                macro_rules! rest_in {
                    ($($width:literal)*) => {
                        match (self.shape.inputs - done) / 8 * 8 {
                            $($width => self.blocks::<$width>(pass, factors, result, done),)*
                            _ => done,
                        }
                    };
                }
                let done = rest_in!(8 16 24 32 40 48 56 64 72 80 88 96 104 112 120);
                self.blocks::<1>(pass, factors, result, done);
            },
        );
    }

    /// Does as many blocks of `WIDTH` channels as fit after those that are `done`, and counts them in.
    #[inline(always)]
    fn blocks<const WIDTH: usize>(
        &self,
        pass: Pass,
        factors: [&[f32]; 2],
        result: &mut [f32],
        mut done: usize,
    ) -> usize {
        let (channels, [down, across]) = (self.shape.inputs, &self.terms[pass as usize]);
        while done + WIDTH <= channels {
            for (line, down) in result.chunks_exact_mut(across.len() * channels).zip(down) {
                for (pixel, across) in line.chunks_exact_mut(channels).zip(across) {
                    let mut sums = [0.0; WIDTH];
                    for down in down {
                        let lines = [&factors[0][down[0] + done..], &factors[1][down[1] + done..]];
                        for across in across {
                            let first = &lines[0][across[0]..across[0] + WIDTH];
                            let second = &lines[1][across[1]..across[1] + WIDTH];
                            for at in 0..WIDTH {
                                sums[at] = first[at].mul_add(second[at], sums[at]);
                            }
                        }
                    }
                    pixel[done..done + WIDTH].copy_from_slice(&sums);
                }
            }
            done += WIDTH;
        }
        done
    }
}

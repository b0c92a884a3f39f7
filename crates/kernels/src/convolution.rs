//! A convolution of any shape, by the algorithm that suits it.

use crate::Kernels;
use crate::depthwise::Depthwise;
use crate::unfolded::Unfolded;
use crate::winograd::Conv3x3;

/// How a filter or a pooling window moves along one axis of a map.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Axis {
    /// The input's.
    pub length: usize,
    pub taps: usize,
    pub stride: usize,
    pub padding: usize,
}

impl Axis {
    pub(crate) fn is_valid(self) -> bool {
        let Self { length, taps, stride, padding } = self;
        length.min(taps).min(stride) > 0 && padding < taps && length + 2 * padding >= taps
    }

    /// The output's length.
    pub fn outputs(self) -> usize {
        (self.length + 2 * self.padding - self.taps) / self.stride + 1
    }

    /// The taps of an output that are on the map, and the input under the first of them.
    #[inline(always)]
    pub(crate) fn reach(self, output: usize) -> (std::ops::Range<usize>, usize) {
        let start = output * self.stride;
        let first = self.padding.saturating_sub(start);
        let end = self.taps.min(self.length + self.padding - start);
        (first..end, start + first - self.padding)
    }
}

/// Maps lie as `[image, y, x, channel]`, and filters as `[output, y, x, input]`.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct ConvShape {
    pub images: usize,
    /// Down, and across.
    pub axes: [Axis; 2],
    pub inputs: usize,
    pub outputs: usize,
    pub groups: usize,
}

impl ConvShape {
    /// The values of the input, the filters and the output.
    pub(crate) fn lengths(&self) -> [usize; 3] {
        let [down, across] = self.axes;
        [
            self.images * down.length * across.length * self.inputs,
            self.outputs * down.taps * across.taps * self.inputs / self.groups,
            self.images * down.outputs() * across.outputs() * self.outputs,
        ]
    }
}

/// A convolution's result or one of its gradients, each of which follows from the other two tensors.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    /// From the filters and the output's gradient.
    InputGradient,
    /// From the input and the output's gradient.
    FilterGradient,
    /// From the input and the filters.
    Output,
}

/// A convolution without a bias or a dilation.
#[derive(Debug, Clone)]
pub struct Convolution {
    lengths: [usize; 3],
    algorithm: Algorithm,
}

#[derive(Debug, Clone)]
enum Algorithm {
    Winograd(Conv3x3),
    Depthwise(Depthwise),
    Unfolded(Unfolded),
}

impl Convolution {
    /// `None` if no kernel takes that shape, or oneDNN's is faster. That of a plain matrix product
    /// counts only with `by_products`.
    pub fn new(kernels: Kernels, shape: ConvShape, by_products: bool) -> Option<Self> {
        let ConvShape { images, axes: [down, across], inputs, outputs, groups } = shape;
        if !(down.is_valid() && across.is_valid() && images.min(inputs).min(outputs) > 0) {
            return None;
        }
        let is_3x3 = shape.axes.iter().all(|own| (own.taps, own.stride, own.padding) == (3, 1, 1));
        let winograd = Conv3x3::new(kernels, [images, down.length, across.length], inputs, outputs);
        let is_depthwise = groups > 1 && [inputs, outputs] == [groups; 2];
        let algorithm = match winograd.filter(|_| is_3x3 && groups == 1) {
            Some(winograd) => Algorithm::Winograd(winograd),
            // With few terms and channels, finding the values takes longer than multiplying them.
            None if is_depthwise && is_3x3 && inputs < 96 => return None,
            None if is_depthwise => Algorithm::Depthwise(Depthwise::new(kernels, shape)),
            None if inputs < 24 && down.stride < 4 => return None,
            None if groups == 1 && by_products => Algorithm::Unfolded(Unfolded { kernels, shape }),
            None => return None,
        };
        Some(Self { lengths: shape.lengths(), algorithm })
    }

    /// Fills `result`. It panics if a slice has not the length that the shape gives.
    pub fn run(&self, pass: Pass, [first, second]: [&[f32]; 2], result: &mut [f32]) {
        let mut lengths = vec![first.len(), second.len()];
        lengths.insert(pass as usize, result.len());
        assert_eq!(lengths, self.lengths);
        match (&self.algorithm, pass) {
            (Algorithm::Winograd(own), Pass::Output) => own.output(first, second, result),
            (Algorithm::Winograd(own), Pass::InputGradient) => {
                own.input_gradient(first, second, result);
            }
            (Algorithm::Winograd(own), Pass::FilterGradient) => {
                own.filter_gradient(first, second, result);
            }
            (Algorithm::Depthwise(own), _) => own.run(pass, [first, second], result),
            (Algorithm::Unfolded(own), _) => own.run(pass, [first, second], result),
        }
    }
}

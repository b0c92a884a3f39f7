//! The CPU kernels of `fast_kernels`. Each call fills its last tensors.

use isotrain_kernels::{
    self as kernels, Activation, Axis, BatchNorm, ConvShape, Factor, Gelu, Pass, Statistics,
};
use pyo3::prelude::*;

use crate::floats::{Tensor, with_floats};

/// A length, and a window's taps, stride and padding.
fn axis([length, taps, stride, padding]: [usize; 4]) -> Axis {
    Axis { length, taps, stride, padding }
}

#[pyclass(frozen)]
pub struct Kernels(kernels::Kernels);

#[pymethods]
impl Kernels {
    /// `None` on a processor without vectors that they can use.
    #[staticmethod]
    fn find() -> Option<Self> {
        kernels::Kernels::new().map(Self)
    }

    #[getter]
    fn is_on_amd(&self) -> bool {
        isotrain_core::machine::is_amd()
    }

    /// The `channels` are the inputs, the outputs and the groups.
    fn convolution(
        &self,
        images: usize,
        axes: [[usize; 4]; 2],
        channels: [usize; 3],
        by_products: bool,
    ) -> Option<Convolution> {
        let [inputs, outputs, groups] = channels;
        let shape = ConvShape { images, axes: axes.map(axis), inputs, outputs, groups };
        kernels::Convolution::new(self.0, shape, by_products).map(Convolution)
    }

    /// Each factor comes with the length of its rows in memory, and whether to transpose it.
    fn multiply(
        &self,
        py: Python,
        left: (Bound<PyAny>, usize, bool),
        right: (Bound<PyAny>, usize, bool),
        adds: bool,
        result: Tensor,
    ) -> PyResult<()> {
        let forms = [(left.1, left.2), (right.1, right.2)];
        with_floats(py, [&left.0, &right.0], [result], |given, [result]| {
            let factor = |at: usize| match (Factor::by_row(given[at], forms[at].0), forms[at].1) {
                (factor, true) => factor.transposed(),
                (factor, false) => factor,
            };
            self.0.multiply([factor(0), factor(1)], result, adds);
        })
    }

    /// `given` are the input, the weights and the biases.
    fn batch_norm(
        &self,
        py: Python,
        given: [Bound<PyAny>; 3],
        epsilon: f64,
        output: Tensor,
    ) -> PyResult<Normalised> {
        with_floats(py, given.each_ref(), [output], |[input, weights, biases], [output]| {
            let norm = BatchNorm::new(self.0, weights.len());
            let statistics = norm.statistics(input, epsilon);
            norm.output(input, &statistics, [weights, biases], output);
            Normalised { norm, statistics, count: input.len() / weights.len() }
        })
    }

    fn drop_out(&self, input: Tensor, share: f64, key: u64, output: Tensor) -> PyResult<()> {
        with_floats(input.py(), [input], [output], |[input], [output]| {
            self.0.drop_out(input, share, key, output);
        })
    }

    /// With the output's `gradient`, the result is the input's.
    fn gelu(
        &self,
        uses_tanh: bool,
        input: Tensor,
        gradient: Option<Tensor>,
        result: Tensor,
    ) -> PyResult<()> {
        let form = if uses_tanh { Gelu::Tanh } else { Gelu::Exact };
        let is_backward = gradient.is_some();
        with_floats(input.py(), [input, gradient.unwrap_or(input)], [result], |given, [result]| {
            self.0.gelu(form, given[0], is_backward.then_some(given[1]), result);
        })
    }

    fn softmax(&self, logits: Tensor, totals: Tensor, probabilities: Tensor) -> PyResult<()> {
        with_floats(logits.py(), [logits], [totals, probabilities], |[logits], [totals, result]| {
            self.0.softmax(logits, totals.as_chunks_mut().0, result);
        })
    }
}

#[pyclass(frozen)]
pub struct Convolution(kernels::Convolution);

#[pymethods]
impl Convolution {
    /// Of the input, the filters and the output, it fills the one at `wanted` from the other two.
    fn run(&self, wanted: usize, first: Tensor, second: Tensor, result: Tensor) -> PyResult<()> {
        let pass = [Pass::InputGradient, Pass::FilterGradient, Pass::Output][wanted];
        with_floats(result.py(), [first, second], [result], |given, [result]| {
            self.0.run(pass, given, result);
        })
    }
}

/// What a batch norm's forward pass has found.
#[pyclass(frozen)]
pub struct Normalised {
    norm: BatchNorm,
    statistics: Statistics,
    count: usize,
}

#[pymethods]
impl Normalised {
    /// Moves running statistics towards these, as torch does.
    fn track(&self, momentum: f64, means: Tensor, variances: Tensor) -> PyResult<()> {
        let blend = |old: &mut f32, new| {
            *old = (momentum * new + (1.0 - momentum) * f64::from(*old)) as f32;
        };
        let unbiased = self.count as f64 / (self.count - 1) as f64;
        with_floats(means.py(), [], [means, variances], |[], [means, variances]| {
            for (channel, (mean, variance)) in means.iter_mut().zip(variances).enumerate() {
                blend(mean, f64::from(self.statistics.means[channel]));
                blend(variance, self.statistics.variances[channel] * unbiased);
            }
        })
    }

    /// `given` are the input, the gradient of the activation's output, the weights and the biases.
    fn gradients(
        &self,
        py: Python,
        given: [Bound<PyAny>; 4],
        activation: usize,
        results: [Bound<PyAny>; 3],
    ) -> PyResult<()> {
        let activation = [Activation::None, Activation::Relu, Activation::Hardswish][activation];
        with_floats(py, given.each_ref(), results.each_ref(), |given, results| {
            let [input, gradient, parameters @ ..] = given;
            self.norm.gradients(
                [input, gradient],
                &self.statistics,
                parameters,
                activation,
                results,
            );
        })
    }
}

//! The values themselves are tested against torch, in `tests/python/test_kernels.py`.

use pulp::Arch;

use crate::{Activation, Axis, BatchNorm, ConvShape, Convolution, Factor, Gelu, Kernels, Pass};

fn values(length: usize, seed: usize) -> Vec<f32> {
    (0..length).map(|at| ((at + 1000 * seed) as f32).sin()).collect()
}

fn filled(length: usize, fill: impl FnOnce(&mut [f32])) -> Vec<f32> {
    let mut result = vec![f32::NAN; length];
    fill(&mut result);
    result
}

/// A value that is left unwritten fails too, since NaN equals nothing.
fn assert_alike_at_any_width(compute: impl Fn(Kernels) -> Vec<f32>) {
    let Some(avx2) = pulp::x86::V3::try_new() else { return };
    assert!(compute(Kernels(Arch::new())) == compute(Kernels(Arch::V3(avx2))));
}

#[test]
fn products_have_the_same_bits_at_any_width() {
    for [rows, depth, columns] in [[1, 1, 1], [7, 300, 45], [103, 19, 290], [12, 513, 24]] {
        let (left, right) = (values(rows * depth, 1), values(depth * columns, 2));
        let lefts = [Factor::by_row(&left, depth), Factor::by_row(&left, rows).transposed()];
        let rights = [Factor::by_row(&right, columns), Factor::by_row(&right, depth).transposed()];
        for factors in lefts.into_iter().flat_map(|left| rights.map(|right| [left, right])) {
            assert_alike_at_any_width(|own| {
                filled(rows * columns, |result| own.multiply(factors, result, false))
            });
        }
    }
}

#[test]
fn convolutions_have_the_same_bits_at_any_width() {
    for [inputs, outputs, groups, taps, stride] in [[25, 70, 1, 3, 2], [147, 147, 147, 5, 1]] {
        let axes = [9, 6].map(|length| Axis { length, taps, stride, padding: 1 });
        let shape = ConvShape { images: 2, axes, inputs, outputs, groups };
        for pass in [Pass::InputGradient, Pass::FilterGradient, Pass::Output] {
            let mut lengths = shape.lengths().to_vec();
            let length = lengths.remove(pass as usize);
            let given = [values(lengths[0], 1), values(lengths[1], 2)];
            assert_alike_at_any_width(|own| {
                let convolution = Convolution::new(own, shape, true).unwrap();
                filled(length, |result| convolution.run(pass, [&given[0], &given[1]], result))
            });
        }
    }
}

#[test]
fn batch_norm_has_the_same_bits_at_any_width() {
    let (channels, length) = (13, 13 * 1001);
    let ([input, gradient], weights) =
        ([1, 2].map(|seed| values(length, seed)), values(channels, 3));
    assert_alike_at_any_width(|own| {
        let (norm, parameters) = (BatchNorm::new(own, channels), [&weights[..]; 2]);
        let statistics = norm.statistics(&input, 1e-5);
        let output = filled(length, |result| norm.output(&input, &statistics, parameters, result));
        let mut results = [length, channels, channels].map(|length| vec![f32::NAN; length]);
        let (maps, slices) = ([&input[..], &gradient], results.each_mut().map(Vec::as_mut_slice));
        norm.gradients(maps, &statistics, parameters, Activation::Hardswish, slices);
        [output, results.concat()].concat()
    });
}

#[test]
fn softmax_and_dropout_have_the_same_bits_at_any_width() {
    let logits = values(3 * 333, 1);
    assert_alike_at_any_width(|own| {
        let softmax =
            filled(logits.len(), |result| own.softmax(&logits, &mut [[0.0; 2]; 3], result));
        filled(logits.len(), |result| own.drop_out(&softmax, 0.3, 7 << 40 | 5, result))
    });
}

#[test]
fn gelu_has_the_same_bits_at_any_width() {
    let input = Vec::from_iter(values(999, 1).iter().map(|own| own * 15.0));
    let gradient = values(input.len(), 2);
    for form in [Gelu::Exact, Gelu::Tanh] {
        for gradient in [None, Some(&gradient[..])] {
            assert_alike_at_any_width(|own| {
                filled(input.len(), |result| own.gelu(form, &input, gradient, result))
            });
        }
    }
}

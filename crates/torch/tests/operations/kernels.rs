//! isotrain's kernels, against libtorch's.

use isotrain_torch::Autocast;
use isotrain_torch::kernels::{convolve, convolve_3x3, max_pool_2x2};
use tch::{Device, Kind, Tensor};

fn random(shape: [i64; 4]) -> Tensor {
    Tensor::randn(shape, (Kind::Float, Device::Cpu))
}

fn channels_last(tensor: Tensor) -> Tensor {
    tensor.permute([0, 2, 3, 1]).contiguous().permute([0, 3, 1, 2])
}

fn ours(input: &Tensor, filters: &Tensor) -> Tensor {
    convolve_3x3(input, filters).unwrap()
}

fn libtorchs(input: &Tensor, filters: &Tensor) -> Tensor {
    input.conv2d(filters, None::<Tensor>, 1, 1, 1, 1)
}

/// The output, and the first and second derivatives of a loss.
fn results(
    convolve: impl Fn(&Tensor, &Tensor) -> Tensor,
    given: [&Tensor; 2],
    kind: Kind,
) -> Vec<Tensor> {
    let leaves = given.map(|tensor| tensor.detach().to_kind(kind).set_requires_grad(true));
    let output = convolve(&leaves[0], &leaves[1]).g_mul_scalar_(0.5);
    let first = Tensor::run_backward(&[output.square().sum(None)], &leaves, true, true);
    let penalty = first[0].square().mean(None) + first[1].square().mean(None);
    let second = Tensor::run_backward(&[penalty], &leaves, false, false);
    [output].into_iter().chain(first).chain(second).collect()
}

// One test, since the seed and the thread count belong to the process.
#[test]
fn they_agree_with_libtorch_to_the_second_derivative_and_leave_the_rest_to_it() {
    tch::manual_seed(0);
    tch::set_num_threads(1);
    check_pooling();
    check_other_shapes();
    check_convolution();
}

fn check_pooling() {
    let results = |pool: fn(&Tensor) -> Tensor, maps: &Tensor| {
        let leaf = [maps.detach().set_requires_grad(true)];
        let output = pool(&leaf[0]).g_mul_scalar_(0.5);
        let first = Tensor::run_backward(&[output.exp().sum(None)], &leaf, true, true).remove(0);
        let second = Tensor::run_backward(&[first.square().sum(None)], &leaf, false, false);
        [&output, &first, &second[0]].map(|result| result.nan_to_num(-77.0, None, None))
    };
    for shape in [[1, 1, 2, 2], [3, 6, 28, 28], [2, 16, 5, 7], [2, 3, 3, 2], [0, 3, 4, 4]] {
        // Many windows have equal values, and some have NaNs or only infinities.
        let ties = random(shape).round();
        let odd = ties.masked_fill(&random(shape).gt(1.0), f64::NAN);
        let odd = odd.masked_fill(&random(shape).gt(0.3), f64::NEG_INFINITY);
        for maps in [channels_last(ties.copy()), channels_last(odd), ties] {
            let expected = results(|maps| maps.max_pool2d_default(2), &maps);
            let got = results(|maps| max_pool_2x2(maps).unwrap(), &maps);
            assert!(got == expected, "on {maps:?}");
        }
    }
    assert!(max_pool_2x2(&channels_last(random([2, 3, 1, 4]))).is_err());
}

fn check_other_shapes() {
    let input = channels_last(random([3, 40, 9, 8]));
    for (taps, stride, padding) in [(1, 1, 0), (1, 2, 0), (3, 2, 1), (5, 1, 2), (3, 1, 3)] {
        let filters = random([24, taps, taps, 40]).permute([0, 3, 1, 2]);
        let ours = |input: &Tensor, filters: &Tensor| {
            convolve(input, filters, [stride, padding], true).unwrap()
        };
        let libtorchs = |input: &Tensor, filters: &Tensor| {
            input.conv2d(filters, None::<Tensor>, stride, padding, 1, 1)
        };
        let exact = results(libtorchs, [&input, &filters], Kind::Double);
        for (got, exact) in results(ours, [&input, &filters], Kind::Float).iter().zip(&exact) {
            let gap = (got - exact).abs().max() / exact.abs().max();
            assert!(gap.double_value(&[]) < 1e-5, "{filters:?} by {stride} is off by {gap:?}");
        }
        let plain = random([24, 40, taps, taps]);
        assert!(ours(&input, &plain).equal(&libtorchs(&input, &plain)));
    }
    assert!(convolve(&input, &random([24, 40, 1, 1]), [-1, 0], true).is_err());
}

fn check_convolution() {
    // Both tile sizes, cut tiles, several blocks of channels, and more tiles than a piece has.
    for [images, inputs, outputs, height, width] in
        [[1, 64, 64, 2, 2], [3, 128, 192, 2, 5], [2, 192, 64, 7, 9], [9, 64, 128, 16, 15]]
    {
        let input = random([images, inputs, height, width]);
        let filters = channels_last(random([outputs, inputs, 3, 3]));
        assert!(!ours(&input, &filters).equal(&libtorchs(&input, &filters)));
        let exact = results(libtorchs, [&input, &filters], Kind::Double);
        for (index, got) in results(ours, [&input, &filters], Kind::Float).iter().enumerate() {
            let gap = (got - &exact[index]).abs().max() / exact[index].abs().max();
            assert!(gap.double_value(&[]) < 1e-5, "result {index} of {input:?} is off by {gap:?}");
        }
    }

    let (input, filters) = (random([2, 64, 4, 4]), channels_last(random([64, 64, 3, 3])));
    let others = [
        (input.copy(), filters.contiguous()),
        (input.to_kind(Kind::Double), filters.to_kind(Kind::Double)),
        (input.narrow(2, 0, 1), filters.copy()),
        (input.narrow(0, 0, 0), filters.copy()),
        (input.get(0), filters.copy()),
        (input.copy(), filters.narrow(0, 0, 48)),
    ];
    for (input, filters) in others {
        assert!(ours(&input, &filters).equal(&libtorchs(&input, &filters)));
    }
    assert!(convolve_3x3(&random([2, 128, 4, 4]), &filters).is_err());
    let autocast = Autocast::enter(Some(Kind::BFloat16), isotrain_torch::Device::CPU).unwrap();
    assert_eq!(ours(&input, &filters).kind(), Kind::BFloat16);
    drop(autocast);
    tch::set_num_threads(2);
    assert!(ours(&input, &filters).equal(&libtorchs(&input, &filters)));
}

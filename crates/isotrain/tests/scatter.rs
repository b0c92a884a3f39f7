//! Cutting nested batches.

use isotrain::nested::{count_samples, scatter};
use isotrain::tch::{Device, Kind, Tensor};
use isotrain::{PerSample, Value};

fn numbers(values: &[i64]) -> Tensor {
    Tensor::from_slice(values)
}

#[test]
fn tensors_and_per_sample_lists_are_split_and_the_rest_is_repeated() {
    let batch = |images: &[i64], boxes: &[&[i64]]| {
        let boxes = PerSample(boxes.iter().map(|&boxes| numbers(boxes).into()).collect());
        let settings =
            Value::List(vec!["train".into(), 0.5.into(), Value::None, Tensor::from(7).into()]);
        let entries = [
            ("images", Value::Tuple(vec![numbers(images).into()])),
            ("boxes", Value::PerSample(boxes)),
            ("settings", settings),
        ];
        Value::Map(entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect())
    };
    let whole = batch(&[1, 2, 3], &[&[10, 11], &[], &[30, 31, 32, 33]]);
    assert_eq!(count_samples(&whole, 0).unwrap(), 3);
    assert_eq!(
        scatter(&whole, 2, 0).unwrap(),
        [batch(&[1, 2], &[&[10, 11], &[]]), batch(&[3], &[&[30, 31, 32, 33]])]
    );
    assert_eq!(scatter(&whole, 4, 0).unwrap()[3], batch(&[], &[]));
}

#[test]
fn another_dimension_can_hold_the_samples() {
    let time_major = Tensor::arange(6, (Kind::Int64, Device::Cpu)).view([2, 3]);
    let parts = scatter(&vec![time_major], 2, 1).unwrap();
    assert_eq!(
        parts,
        [[Tensor::from_slice2(&[[0_i64, 1], [3, 4]])], [Tensor::from_slice2(&[[2_i64], [5]])]]
    );
}

#[test]
fn parts_that_disagree_are_an_error() {
    let error = scatter(&(numbers(&[1, 2, 3]), PerSample(vec![1, 2])), 2, 0).unwrap_err();
    assert_eq!(error.to_string(), "one part of the batch has 3 samples, and another has 2");
    let error = scatter(&numbers(&[1]), 2, 1).unwrap_err();
    assert_eq!(error.to_string(), "a tensor of shape [1] has no dimension 1 to cut");
    assert!(count_samples(&(1.0, "text"), 0).is_err());
}

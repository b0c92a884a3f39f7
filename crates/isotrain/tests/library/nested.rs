//! Cutting, converting and reducing nested values.

use isotrain::ndarray::{arr0, array};
use isotrain::nested::{HostArray, count_samples, scatter, to_cpu};
use isotrain::tch::{Device, Kind, Tensor};
use isotrain::{PerSample, ProcessGroup, ReduceOp, Value};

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

fn map<const N: usize>(entries: [(&str, Value); N]) -> Value {
    Value::Map(entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect())
}

#[test]
fn reductions_match_maps_by_key_and_leave_their_input_alone() {
    let work = |group: ProcessGroup| -> isotrain::Result<()> {
        let rank = group.rank() as i64;
        let loss = |value: f32| Tensor::from_slice(&[value, 1.0]);
        let value = |losses: Tensor, count: Value, extra: Value| {
            let nested = Value::Tuple(vec![Value::List(vec![count]), "text".into(), Value::None]);
            match rank {
                0 => map([("loss", losses.into()), ("nested", nested), ("only rank 0", extra)]),
                _ => map([("nested", nested), ("loss", losses.into())]),
            }
        };
        let own =
            || value(loss(rank as f32).set_requires_grad(true), (2 + rank).into(), 0.5.into());
        let input = own();
        assert_eq!(input.reduce(&group, ReduceOp::Mean)?, value(loss(0.5), 2.5.into(), 0.5.into()));
        assert_eq!(
            input.reduce(&group, ReduceOp::Sum)?,
            value(Tensor::from_slice(&[1.0_f32, 2.0]), 5.into(), 0.5.into())
        );
        assert_eq!(input.reduce(&group, ReduceOp::Min)?, value(loss(0.0), 2.into(), 0.5.into()));
        assert_eq!(input.reduce(&group, ReduceOp::Max)?, value(loss(1.0), 3.into(), 0.5.into()));
        assert_eq!(
            input.weighted_mean(&group, [1.0, 3.0][group.rank()])?,
            value(loss(0.75), 2.75.into(), 0.5.into())
        );
        assert_eq!(input, own());

        let error = map([("x", numbers(&[1, 2][..=group.rank()]).into())])
            .reduce(&group, ReduceOp::Sum)
            .unwrap_err();
        assert_eq!(error.to_string(), "value[\"x\"] has shape [1] on rank 0, but [2] on rank 1");
        Ok(())
    };
    isotrain::launch_with(&isotrain_testkit::launcher(2), work).unwrap();
}

#[test]
fn tensors_become_scalars_and_arrays() {
    let grid = || Tensor::from_slice2(&[[1_i32, 2], [3, 4]]).tr();
    let value = Value::Tuple(vec![
        Tensor::from(0.5_f32).set_requires_grad(true).into(),
        numbers(&[i64::MAX]).into(),
        grid().into(),
    ]);
    assert_eq!(
        value.to_scalars().unwrap(),
        Value::Tuple(vec![0.5.into(), i64::MAX.into(), grid().into()])
    );
    let arrays = [
        HostArray::F32(arr0(0.5).into_dyn()),
        HostArray::I64(array![i64::MAX].into_dyn()),
        HostArray::I64(array![[1, 3], [2, 4]].into_dyn()),
    ];
    assert_eq!(value.to_arrays().unwrap(), Value::Tuple(arrays.map(Value::Array).into()));
    assert_eq!(to_cpu(&value).unwrap(), value);
}

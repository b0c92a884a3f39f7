//! Padded, ragged and host-only fields.

use std::sync::Arc;

use isotrain::data::images::*;
use isotrain::data::{self, Dataset, Field, Fields, ImageTensors, SampleKey, collate};
use isotrain::tch::{Device, Kind, Tensor};
use isotrain::{OnHost, PerSample, Value, nested};

fn ones(shape: &[i64]) -> Tensor {
    Tensor::ones(shape, (Kind::Float, Device::Cpu))
}

fn padded(shape: &[i64], dims: usize) -> Field {
    Field::Pad { tensor: ones(shape), dims, value: -1.0 }
}

fn fields<const N: usize>(named: [(&str, Field); N]) -> Fields {
    named.into_iter().map(|(name, field)| (name.into(), field)).collect()
}

#[test]
fn each_field_is_joined_cut_and_converted_in_its_own_way() {
    let sample = |shape: &[i64], boxes: i64| {
        fields([
            ("image", padded(shape, 2)),
            ("label", Field::Stack(Tensor::from(boxes))),
            ("boxes", Field::List(ones(&[boxes, 4]).into())),
            ("scale", Field::Host(ones(&[boxes]).into())),
        ])
    };
    let mut second = sample(&[1, 2, 1], 0);
    second.reverse();
    let batch = collate(vec![sample(&[1, 1, 2], 3), second]).unwrap();
    let Value::Map(joined) = &batch else { panic!("{batch:?}") };
    let image = Tensor::from_slice(&[1.0_f32, 1.0, -1.0, -1.0, 1.0, -1.0, 1.0, -1.0]);
    assert_eq!(joined["image"], image.view([2, 1, 2, 2]).into());
    assert_eq!(joined["label"], Tensor::from_slice(&[3_i64, 0]).into());

    let first = nested::scatter(&batch, 2, 0).unwrap().remove(0);
    let Value::Map(doubled) = nested::map_tensors(&first, |tensor| Ok(tensor * 2)).unwrap() else {
        panic!()
    };
    assert_eq!(
        doubled["boxes"],
        Value::PerSample(PerSample(vec![Value::Tensor(ones(&[3, 4]) * 2)]))
    );
    assert_eq!(doubled["scale"], Value::OnHost(OnHost(vec![ones(&[3]).into()])));
}

#[test]
fn fields_that_do_not_fit_together_are_named() {
    let stacked = |shape: &[i64]| Field::Stack(ones(shape));
    for (first, second, expected) in [
        (stacked(&[2]), stacked(&[3]), "Float [2] and Float [3] cannot be stacked"),
        (padded(&[3, 2], 1), padded(&[1, 2], 1), "with 1 dimension padded"),
        (padded(&[3], 2), padded(&[3], 2), "has no 2 dimensions to pad"),
        (stacked(&[]), Field::Stack(Tensor::from(1_i64)), "Float [] and Int64 []"),
        (
            stacked(&[2]),
            Field::Host(1.into()),
            "it is stacked in one sample, and kept on the host in another",
        ),
    ] {
        let error =
            collate(vec![fields([("x", first)]), fields([("x", second)])]).unwrap_err().to_string();
        assert!(error.starts_with("field `x`: ") && error.contains(expected), "{error}");
    }
    let error = collate(vec![fields([]), fields([("x", stacked(&[]))])]).unwrap_err();
    assert_eq!(error.to_string(), "field `x`: only 1 of 2 samples have it");
}

/// Image `n` is `n + 2` pixels wide, and has `n` boxes and a crowd.
struct Scenes;

impl Source for Scenes {
    fn len(&self) -> usize {
        3
    }

    fn read(&self, index: usize) -> data::Result<Stored> {
        Image::filled(index + 2, 2, 1, [255; 3]).map(Stored::Pixels)
    }

    fn target(&self, index: usize) -> Target {
        let mut boxes = vec![BoundingBox::new([0.0, 0.0, 1.0, 2.0], 7); index + 1];
        boxes[0].crowd = true;
        Target::Boxes(boxes)
    }
}

#[test]
fn images_with_boxes_become_padded_and_ragged_tensors() {
    let dataset = ImageDataset::new(Arc::new(Scenes), Normalize::new(&[0.5], &[0.25], 3).unwrap())
        .transform(transforms::Flip(1.0))
        .pad_batches(true)
        .map(ImageTensors::new);
    let samples = [0, 2].map(|index| dataset.sample(&SampleKey::new(index)).unwrap());
    let batch = dataset.collate(samples.into()).unwrap();
    assert_eq!(batch.images.size(), [2, 3, 2, 4]);
    assert_eq!(batch.images.get(0).get(2).get(1), Tensor::from_slice(&[2.0_f32, 2.0, 0.0, 0.0]));
    assert_eq!(batch.boxes.0[0].size(), [0, 4]);
    assert_eq!(batch.boxes.0[1], Tensor::from_slice2(&[[3.0_f32, 0.0, 4.0, 2.0]; 2]));
    assert_eq!(batch.box_classes.0[1], Tensor::from_slice(&[7_i64, 7]));
    assert_eq!(batch.crowd_boxes.0[0].size(), [1, 4]);
    let info = &batch.info.0[1];
    assert_eq!((info.index, batch.info.0[0].padded_size), (2, [2, 2]));
    assert_eq!(info.mapping.inverse().edges([3.0, 0.0, 4.0, 2.0]), [0.0, 0.0, 1.0, 2.0]);
}

//! Joins samples of named fields into a batch, as mmcv's `DataContainer` and `collate` do.

use indexmap::IndexMap;
use isotrain_comm::wording;
use tch::Tensor;

use super::{Error, Result};
use crate::nested::{OnHost, PerSample, Value};

/// A sample's fields by name.
pub type Fields = IndexMap<String, Field>;

/// A part of a sample, and how it is joined with the same part of the others.
#[derive(Debug)]
#[non_exhaustive]
pub enum Field {
    /// Stacked along a new first dimension.
    Stack(Tensor),
    /// Stacked after padding the ends of the last `dims` dimensions to the batch's largest.
    Pad {
        /// The sample's values.
        tensor: Tensor,
        /// 2 for the height and the width of an image.
        dims: usize,
        /// What the padding holds.
        value: f64,
    },
    /// Kept as a [`PerSample`] list, whose tensors move to the device.
    List(Value),
    /// Kept as an [`OnHost`] list, which stays where it is.
    Host(Value),
}

/// Joins one shard's samples into a [`Value::Map`], for [`Dataset::collate`](super::Dataset).
///
/// ```
/// use isotrain::data::{Field, Fields, collate};
/// use isotrain::tch::{Device, Kind, Tensor};
/// use isotrain::Value;
///
/// let sample = |width: i64, boxes: i64| {
///     let ones = |shape: &[i64]| Tensor::ones(shape, (Kind::Float, Device::Cpu));
///     Fields::from([
///         ("image".into(), Field::Pad { tensor: ones(&[3, 8, width]), dims: 2, value: 0.0 }),
///         ("boxes".into(), Field::List(ones(&[boxes, 4]).into())),
///         ("width".into(), Field::Host(width.into())),
///     ])
/// };
/// let Value::Map(batch) = collate(vec![sample(5, 2), sample(9, 0)])? else { unreachable!() };
/// assert!(matches!(&batch["image"], Value::Tensor(images) if images.size() == [2, 3, 8, 9]));
/// # Ok::<(), isotrain::Error>(())
/// ```
pub fn collate(samples: Vec<Fields>) -> Result<Value> {
    let count = samples.len();
    let mut columns = IndexMap::<_, Vec<_>>::new();
    for (name, field) in samples.into_iter().flatten() {
        columns.entry(name).or_default().push(field);
    }
    let join_named = |(name, fields): (String, Vec<Field>)| {
        let joined = match fields.len() {
            found if found == count => join(fields),
            found => Err(crate::Error::invalid(format!("only {found} of {count} samples have it"))),
        };
        let joined = joined.map_err(|error| Error::other(format!("field `{name}`: {error}")))?;
        Ok((name, joined))
    };
    columns.into_iter().map(join_named).collect::<Result<_>>().map(Value::Map)
}

fn join(fields: Vec<Field>) -> crate::Result<Value> {
    let manner = |field: &Field| match field {
        Field::Stack(_) => "stacked".to_owned(),
        Field::Pad { dims, value, .. } => {
            format!("padded in {} with {value}", wording::count(*dims, "dimension"))
        }
        Field::List(_) => "a list".into(),
        Field::Host(_) => "kept on the host".into(),
    };
    let first = manner(&fields[0]);
    if let Some(other) = fields.iter().map(manner).find(|other| *other != first) {
        return Err(crate::Error::invalid(format!(
            "it is {first} in one sample, and {other} in another"
        )));
    }
    let (is_host, mut padding) = (matches!(fields[0], Field::Host(_)), (0, 0.0));
    let (mut tensors, mut values) = (Vec::new(), Vec::new());
    for field in fields {
        match field {
            Field::Stack(tensor) => tensors.push(tensor),
            Field::Pad { tensor, dims, value } => {
                padding = (dims, value);
                tensors.push(tensor);
            }
            Field::List(value) | Field::Host(value) => values.push(value),
        }
    }
    Ok(match tensors.is_empty() {
        false => Value::Tensor(stack(&tensors, padding.0, padding.1)?),
        true if is_host => Value::OnHost(OnHost(values)),
        true => Value::PerSample(PerSample(values)),
    })
}

fn stack(tensors: &[Tensor], padded: usize, value: f64) -> crate::Result<Tensor> {
    let wrong = |problem: String| Err(crate::Error::invalid(problem));
    if !tensors.iter().all(Tensor::defined) {
        return wrong("a tensor is undefined".into());
    }
    let (first, kind) = (tensors[0].size(), tensors[0].f_kind()?);
    let Some(fixed) = first.len().checked_sub(padded) else {
        return wrong(format!("a tensor of shape {first:?} has no {padded} dimensions to pad"));
    };
    let mut shape = first.clone();
    for tensor in tensors {
        let (own, own_kind) = (tensor.size(), tensor.f_kind()?);
        if own.len() != first.len() || own[..fixed] != first[..fixed] || own_kind != kind {
            return wrong(format!(
                "{kind:?} {first:?} and {own_kind:?} {own:?} cannot be stacked, with {} padded",
                wording::count(padded, "dimension")
            ));
        }
        shape.iter_mut().zip(own).for_each(|(largest, own)| *largest = own.max(*largest));
    }
    if tensors.iter().all(|tensor| tensor.size() == shape) {
        return Ok(Tensor::f_stack(tensors, 0)?);
    }
    shape.insert(0, tensors.len() as i64);
    let batch = crate::Device::of(&tensors[0]).zeros(&shape, kind)?.f_fill_(value)?;
    for (row, tensor) in (0..).zip(tensors) {
        let mut sides = (0..).zip(tensor.size());
        let narrow = |part: Tensor, (dim, side)| part.f_narrow(dim, 0, side);
        sides.try_fold(batch.f_get(row)?, narrow)?.f_copy_(tensor)?;
    }
    Ok(batch)
}

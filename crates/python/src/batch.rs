//! A batch on its way from a loader to a Python step.

use isotrain::data::images::Target;
use isotrain::data::{Field, Fields, ImageTensors, collate};
use isotrain::nested::{self, Visitor};
use isotrain::tch::Tensor;
use isotrain::{Error, Nested, Result, Value};
use isotrain_torch::TensorExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::errors::{engine, keep};
use crate::tensors::PyTensor;

pub enum Batch {
    /// Images and their labels.
    Classes((Tensor, Tensor)),
    Lines(ImageTensors),
    Scenes(ImageTensors),
    Python(Py<PyAny>),
}

impl Batch {
    pub fn to_python(&self, py: Python) -> PyResult<Py<PyAny>> {
        let (batch, fields) = match self {
            Self::Python(value) => return Ok(value.clone_ref(py)),
            Self::Classes((images, labels)) => {
                return Ok((PyTensor::of(images), PyTensor::of(labels))
                    .into_pyobject(py)?
                    .into_any()
                    .unbind());
            }
            Self::Lines(batch) | Self::Scenes(batch) => (batch, PyDict::new(py)),
        };
        let (info, each) =
            (|| batch.info.0.iter(), |all: &[Tensor]| Vec::from_iter(all.iter().map(PyTensor::of)));
        fields.set_item("images", PyTensor::of(&batch.images))?;
        if let Self::Lines(_) = self {
            let text = |target: &Target| {
                if let Target::Text(text) = target { text.clone() } else { String::new() }
            };
            fields.set_item("texts", Vec::from_iter(info().map(|one| text(&one.target))))?;
        } else {
            fields.set_item("boxes", each(&batch.boxes.0))?;
            fields.set_item("labels", each(&batch.box_classes.0))?;
            fields.set_item("crowd_boxes", each(&batch.crowd_boxes.0))?;
        }
        fields.set_item(
            "sizes",
            Vec::from_iter(info().map(|one| <(usize, usize)>::from(one.unpadded_size))),
        )?;
        fields.set_item("indices", Vec::from_iter(info().map(|one| one.index)))?;
        Ok(fields.into_any().unbind())
    }
}

impl Nested for Batch {
    fn rebuild(&self, visitor: &mut dyn Visitor) -> Result<Self> {
        Ok(match self {
            Self::Classes(pair) => Self::Classes(pair.rebuild(visitor)?),
            Self::Lines(batch) => Self::Lines(batch.rebuild(visitor)?),
            Self::Scenes(batch) => Self::Scenes(batch.rebuild(visitor)?),
            Self::Python(value) => Self::Python(Python::attach(|py| {
                rebuild(value.bind(py), visitor, false, 0).map(Bound::unbind)
            })?),
        })
    }
}

/// A container's items, whether it has one for each sample, whether they stay on the host, and
/// what makes a like container of other items.
type Parts<'py> = (Vec<Bound<'py, PyAny>>, bool, bool, Bound<'py, PyAny>);

/// Python's own limit on recursion does not see this function's.
const DEEPEST: usize = 200;

fn rebuild<'py>(
    value: &Bound<'py, PyAny>,
    visitor: &mut dyn Visitor,
    in_sample: bool,
    depth: usize,
) -> Result<Bound<'py, PyAny>> {
    static TAKE_APART: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if let Some(tensor) = PyTensor::find(value).map_err(keep)? {
        let new =
            if in_sample { visitor.sample_tensor(&tensor) } else { visitor.batch_tensor(&tensor) }?;
        return match new.identity() == tensor.identity() {
            true => Ok(value.clone()),
            false => PyTensor(new).into_pyobject(value.py()).map_err(keep),
        };
    }
    if depth > DEEPEST {
        return Err(Error::Setting("a batch must not contain itself".into()));
    }
    let parts = TAKE_APART
        .import(value.py(), "isotrain._containers", "take_apart")
        .and_then(|take_apart| take_apart.call1((value,))?.extract::<Option<Parts>>());
    let Some((items, per_sample, on_host, make)) = parts.map_err(keep)? else {
        return Ok(value.clone());
    };
    let kept =
        if per_sample && !in_sample { &items[visitor.keep(items.len())?] } else { &items[..] };
    let item = |item: &Bound<'py, PyAny>| match on_host {
        true => Ok(item.clone()),
        false => rebuild(item, visitor, in_sample || per_sample, depth + 1),
    };
    make.call1((kept.iter().map(item).collect::<Result<Vec<_>>>()?,)).map_err(keep)
}

#[pyfunction]
pub fn cut(py: Python, batch: Py<PyAny>, parts: usize, dim: usize) -> PyResult<Vec<Py<PyAny>>> {
    let parts = engine(py, || nested::scatter(&Batch::Python(batch), parts, dim))?;
    parts.iter().map(|part| part.to_python(py)).collect()
}

/// Stacks after padding the last `dims` dimensions. Messages call the tensors `name`.
#[pyfunction]
pub fn stack(
    py: Python,
    name: String,
    tensors: Vec<PyTensor>,
    dims: usize,
    value: f64,
) -> PyResult<PyTensor> {
    engine(py, move || {
        let sample =
            |PyTensor(tensor)| Fields::from([(name.clone(), Field::Pad { tensor, dims, value })]);
        let joined = collate(tensors.into_iter().map(sample).collect())
            .map_err(|error| Error::Setting(error.to_string()))?;
        match if let Value::Map(mut fields) = joined { fields.pop() } else { None } {
            Some((_, Value::Tensor(stacked))) => Ok(PyTensor(stacked)),
            _ => Err(Error::Setting("there is nothing to stack".into())),
        }
    })
}

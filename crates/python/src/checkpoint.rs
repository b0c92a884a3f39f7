//! A checkpoint that Python fills, or restores from.

use std::path::PathBuf;

use isotrain_core::checkpoint::{self, Frozen, OptimizerSettings, StoredTensor};
use isotrain_core::file_names::CHECKPOINTS_FOLDER;
use isotrain_core::tensor::{HostTensor, Named};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::{exception, without_gil};
use crate::tensors::{all_to_torch, borrow_all, copy_all, to_torch};

/// Each frozen tensor's file and checksum.
type Places = Named<(String, String)>;

fn places_of(frozen: Named<Frozen>) -> Places {
    frozen.into_iter().map(|(name, Frozen { file, xxh3 })| (name, (file, xxh3))).collect()
}

fn frozen_at(places: Places) -> Named<Frozen> {
    places.into_iter().map(|(name, (file, xxh3))| (name, Frozen { file, xxh3 })).collect()
}

/// Writes tensors that the run's later checkpoints will refer to.
#[pyfunction]
pub fn store_frozen(
    py: Python,
    work_dir: PathBuf,
    tensors: Named<Bound<PyAny>>,
) -> PyResult<Places> {
    let tensors = borrow_all(tensors)?;
    without_gil(py, || checkpoint::store_frozen(&work_dir, &tensors)).map(places_of)
}

/// Reads frozen tensors one at a time.
#[pyclass(module = "isotrain._native", frozen)]
pub struct FrozenFiles(Named<StoredTensor>);

#[pymethods]
impl FrozenFiles {
    #[new]
    fn open(py: Python, work_dir: PathBuf, places: Places) -> PyResult<Self> {
        let folder = work_dir.join(CHECKPOINTS_FOLDER);
        without_gil(py, || checkpoint::open_frozen(&folder, &frozen_at(places))).map(Self)
    }

    fn read(&self, py: Python, name: &str) -> PyResult<Py<PyAny>> {
        let stored = self.0.get(name).ok_or_else(|| PyValueError::new_err("no such tensor"))?;
        to_torch(py, without_gil(py, || stored.read(HostTensor::new))?)
    }
}

type Contents = checkpoint::Checkpoint<HostTensor>;

/// Empty once it has gone to the writer.
#[pyclass(module = "isotrain._native")]
pub struct Checkpoint(pub Option<Contents>);

impl Checkpoint {
    pub fn contents(&mut self) -> PyResult<&mut Contents> {
        self.0.as_mut().ok_or_else(|| PyValueError::new_err("the checkpoint has been written"))
    }
}

#[pymethods]
impl Checkpoint {
    /// Copies the tensors, as `put_optimizer` does.
    fn put_tensors(
        &mut self,
        py: Python,
        name: &str,
        tensors: Named<Bound<PyAny>>,
    ) -> PyResult<()> {
        self.contents()?.put_tensors(name, copy_all(py, tensors)?).map_err(exception)
    }

    fn put_optimizer(
        &mut self,
        py: Python,
        settings: (String, f64, f64),
        state: Named<Bound<PyAny>>,
    ) -> PyResult<()> {
        let (phase, lr, momentum) = settings;
        let settings = OptimizerSettings { phase, lr, momentum };
        self.contents()?.put_optimizer(settings, copy_all(py, state)?).map_err(exception)
    }

    /// Notes the weights that it does not hold itself: the frozen ones, and the further names of tied ones.
    fn refer_to(&mut self, frozen: Places, tied: Named<String>) -> PyResult<()> {
        let manifest = &mut self.contents()?.manifest;
        (manifest.frozen, manifest.tied) = (frozen_at(frozen), tied);
        Ok(())
    }

    /// The weights that it holds, and what `refer_to` has noted.
    fn take_weights(&mut self, py: Python) -> PyResult<(Named<Py<PyAny>>, Places, Named<String>)> {
        let contents = self.contents()?;
        let (frozen, tied) = (contents.manifest.frozen.clone(), contents.manifest.tied.clone());
        Ok((all_to_torch(py, contents.take_weights())?, places_of(frozen), tied))
    }

    fn holds_best(&mut self) -> PyResult<bool> {
        Ok(self.contents()?.manifest.holds_best())
    }

    /// Empty if there are none of that name.
    fn take_tensors(&mut self, py: Python, name: &str) -> PyResult<Named<Py<PyAny>>> {
        all_to_torch(py, self.contents()?.take_tensors(name).unwrap_or_default())
    }

    /// The rate, the momentum and the state of the optimizer of phase number `index`.
    fn take_optimizer(
        &mut self,
        py: Python,
        index: usize,
        phase: &str,
    ) -> PyResult<(f64, f64, Named<Py<PyAny>>)> {
        let (settings, file) = self.contents()?.optimizer(index, phase).map_err(exception)?;
        Ok((settings.lr, settings.momentum, self.take_tensors(py, &file)?))
    }
}

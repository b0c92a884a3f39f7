use std::sync::Mutex;

use tch::Tensor;

use super::{Dataset, Error, Result, SampleKey, from_torch};
use crate::nested;

/// Inputs and targets that are already tensors, with one sample a row.
#[derive(Debug)]
pub struct TensorDataset {
    // `Tensor` is not `Sync`.
    tensors: Mutex<(Tensor, Tensor)>,
    rows: usize,
    fingerprint: u64,
}

impl TensorDataset {
    /// Fails unless both tensors have the same number of rows.
    pub fn new(inputs: &Tensor, targets: &Tensor) -> crate::Result<Self> {
        let tensors = (inputs.f_detach()?, targets.f_detach()?);
        let rows = nested::count_samples(&tensors, 0)?;
        // Enough rows to tell data sets apart, without reading all of a large one.
        let every = (rows / 256).max(1) as i64;
        let probe = nested::map_tensors(&tensors, |all| Ok(all.f_slice(0, None, None, every)?))?;
        let fingerprint = nested::checksum(&probe)?;
        Ok(Self { tensors: tensors.into(), rows, fingerprint })
    }
}

impl Dataset for TensorDataset {
    type Sample = i64;
    type Batch = (Tensor, Tensor);

    fn len(&self) -> usize {
        self.rows
    }

    fn sample(&self, key: &SampleKey) -> Result<i64> {
        Ok(key.index as i64)
    }

    fn collate(&self, rows: Vec<i64>) -> Result<Self::Batch> {
        let tensors = self.tensors.lock().map_err(Error::other)?;
        let pick = |all: &Tensor| -> isotrain_torch::Result<Tensor> {
            Ok(all
                .f_index_select(0, &crate::Device::of(all).place(&Tensor::f_from_slice(&rows)?)?)?)
        };
        Ok((pick(&tensors.0).map_err(from_torch)?, pick(&tensors.1).map_err(from_torch)?))
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }
}

use isotrain_core::step::{self, TensorSpec};
use tch::{Kind, Tensor};

use crate::Device;

/// The core's layout of some tensors, and the device whose memory holds the buckets.
#[derive(Debug, PartialEq)]
pub(crate) struct Layout {
    places: step::Layout<Kind>,
    pub device: Device,
}

impl Layout {
    pub fn new(tensors: &[(Vec<String>, Tensor)], cap: usize, device: Device) -> Self {
        let spec = |(names, tensor): &(Vec<String>, Tensor)| TensorSpec {
            names: names.clone(),
            shape: tensor.size(),
            strides: tensor.stride(),
            kind: tensor.kind(),
            element_bytes: tensor.kind().elt_size_in_bytes(),
        };
        Self { places: step::Layout::new(tensors.iter().map(spec), cap), device }
    }
}

impl std::ops::Deref for Layout {
    type Target = step::Layout<Kind>;

    fn deref(&self) -> &Self::Target {
        &self.places
    }
}

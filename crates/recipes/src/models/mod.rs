//! The built-in models, as plain tch modules with PyTorch's names and initialisation.

mod centernet;
mod crnn;
mod gan;
mod layers;
mod lenet;
mod resnet;
mod vit;

pub(crate) use centernet::CenterNet;
pub use crnn::Crnn;
pub(crate) use gan::{Discriminator, Generator};
use isotrain::cross_shard::CrossShard;
use isotrain::tch::nn::{self, ModuleT};
use lenet::LeNet;
use resnet::{Depth, ResNet};
pub use vit::ViT;

use crate::ModelName;

/// Any of the built-in classifiers.
#[derive(Debug)]
pub struct BuiltIn(Box<dyn ModuleT>);

impl BuiltIn {
    /// Makes a classifier for images of `[channels, height, width]`.
    pub fn new(
        name: ModelName,
        path: &nn::Path,
        image: [i64; 3],
        classes: i64,
    ) -> isotrain::Result<Self> {
        Self::synchronised(name, path, image, classes, None)
    }

    pub(crate) fn with_frozen_statistics(self) -> Self {
        Self(Box::new(Evaluating(self)))
    }

    /// The same, with any batch norm synchronised `across` the shards.
    pub(crate) fn synchronised(
        name: ModelName,
        path: &nn::Path,
        image: [i64; 3],
        classes: i64,
        across: Option<&CrossShard>,
    ) -> isotrain::Result<Self> {
        let resnet = |depth| Box::new(ResNet::new(path, depth, image[0], classes, across));
        Ok(Self(match name {
            ModelName::LeNet => Box::new(LeNet::new(path, image, classes)?),
            ModelName::ResNet18 => resnet(Depth::Layers18),
            ModelName::ResNet34 => resnet(Depth::Layers34),
            ModelName::ResNet50 => resnet(Depth::Layers50),
            ModelName::ViTTiny => Box::new(ViT::new(path, 3, image, classes)?),
            ModelName::ViTSmall => Box::new(ViT::new(path, 6, image, classes)?),
            ModelName::ViTBase => Box::new(ViT::new(path, 12, image, classes)?),
            other => {
                return Err(isotrain::Error::Setting(format!("`{other}` is not a classifier")));
            }
        }))
    }
}

/// Always in evaluation mode, in which batch norm uses its running statistics and leaves them alone.
#[derive(Debug)]
struct Evaluating(BuiltIn);

impl ModuleT for Evaluating {
    fn forward_t(&self, images: &isotrain::tch::Tensor, _: bool) -> isotrain::tch::Tensor {
        self.0.forward_t(images, false)
    }
}

impl ModuleT for BuiltIn {
    fn forward_t(&self, images: &isotrain::tch::Tensor, train: bool) -> isotrain::tch::Tensor {
        self.0.forward_t(images, train)
    }
}

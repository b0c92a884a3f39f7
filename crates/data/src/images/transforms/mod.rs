//! Changes to a [`Sample`], which keep its boxes in step with its image.
//!
//! Those with a namesake in torchvision have its geometry and its arithmetic.

/// Declares a struct that can gain fields, with a setter for each.
macro_rules! with_setters {
    (
        $(#[$meta:meta])*
        pub struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* }
    ) => {
        $(#[$meta])*
        #[non_exhaustive]
        pub struct $name { $($(#[$doc])* pub $field: $type,)* }

        impl $name {
            $($(#[$doc])* pub fn $field(self, $field: $type) -> Self { Self { $field, ..self } })*
        }
    };
}

mod colour;
mod crop;
mod erase;
mod flip;
mod rand_augment;
mod resize;
mod text_line;

pub use colour::{Adjust, ColorJitter};
pub use crop::{CenterCrop, Pad, RandomCrop, RandomResizedCrop};
pub use erase::RandomErasing;
pub use flip::{Flip, VerticalFlip};
pub use rand_augment::{Augmentation, RandAugment};
pub use resize::{KeepRatioResize, Resize, Stretch};
pub use text_line::{LineScale, TextLine};

use super::Sample;
use crate::{Result, Rng};

const BLACK: [u8; 3] = [0; 3];

/// One step in preparing a sample. A function with the arguments of `apply` is one too.
///
/// ```
/// use isotrain_data::images::{Sample, transforms::Transform};
/// use isotrain_data::{Result, Rng};
///
/// struct Invert(f64);
///
/// impl Transform for Invert {
///     fn apply(&self, sample: &mut Sample, rng: &mut Rng) -> Result<()> {
///         if rng.chance(self.0) {
///             sample.image.pixels_mut().iter_mut().for_each(|byte| *byte = 255 - *byte);
///         }
///         Ok(())
///     }
/// }
/// ```
pub trait Transform: Send + Sync + 'static {
    /// The result must depend only on `sample` and on what is drawn from `rng`.
    fn apply(&self, sample: &mut Sample, rng: &mut Rng) -> Result<()>;
}

impl<F: Fn(&mut Sample, &mut Rng) -> Result<()> + Send + Sync + 'static> Transform for F {
    fn apply(&self, sample: &mut Sample, rng: &mut Rng) -> Result<()> {
        self(sample, rng)
    }
}

impl Transform for Box<dyn Transform> {
    fn apply(&self, sample: &mut Sample, rng: &mut Rng) -> Result<()> {
        (**self).apply(sample, rng)
    }
}

/// Rounds as Python does.
fn round(length: f64) -> usize {
    length.round_ties_even() as usize
}

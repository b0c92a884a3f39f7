use serde_json::Value;

use super::decode::{decode, decoded_size};
use super::{DecodeOptions, Image, Target};
use crate::{Error, Result};

/// An image as a [`Source`] holds it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stored {
    /// The bytes of an image file.
    Encoded(Vec<u8>),
    /// Pixels, which need no decoding and no cache.
    Pixels(Image),
}

/// Numbered images, each with what a model should make of it.
///
/// ```
/// use isotrain_data::images::{Image, Source, Stored, Target};
///
/// struct Shades;
///
/// impl Source for Shades {
///     fn len(&self) -> usize {
///         256
///     }
///
///     fn read(&self, index: usize) -> isotrain_data::Result<Stored> {
///         Image::filled(8, 8, 3, [index as u8; 3]).map(Stored::Pixels)
///     }
///
///     fn target(&self, index: usize) -> Target {
///         Target::Class((index >= 128).into())
///     }
/// }
/// ```
pub trait Source: Send + Sync + 'static {
    /// The number of images.
    fn len(&self) -> usize;

    /// Reads one image. Give an [`Error::Unreadable`] for one that a loader may skip.
    fn read(&self, index: usize) -> Result<Stored>;

    /// An image's label, which should be at hand without reading it.
    fn target(&self, index: usize) -> Target;

    /// The width and height that an annotation states. An image of another size is unreadable.
    fn size(&self, _index: usize) -> Option<[usize; 2]> {
        None
    }

    /// An image's id, as its COCO file spells it.
    fn image_id(&self, _index: usize) -> Option<Value> {
        None
    }

    /// The same for the class of this name.
    fn category_id(&self, _name: &str) -> Option<Value> {
        None
    }

    /// The channels that suit the images: 1 or 3.
    fn channels(&self) -> usize {
        3
    }

    /// Says where an image is, for messages.
    fn describe(&self, index: usize) -> String {
        format!("image {index}")
    }

    /// See [`Dataset::fingerprint`](crate::Dataset::fingerprint).
    fn fingerprint(&self) -> u64 {
        0
    }

    /// Whether there are no images.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl dyn Source {
    /// Reads and decodes an image, and holds it to its annotated size.
    pub fn image(&self, index: usize, options: DecodeOptions) -> Result<Image> {
        self.unpack(index, self.read(index)?, options)
    }

    pub(super) fn unpack(
        &self,
        index: usize,
        stored: Stored,
        options: DecodeOptions,
    ) -> Result<Image> {
        let (image, bytes) = match stored {
            Stored::Pixels(image) => (image, Vec::new()),
            Stored::Encoded(bytes) => match decode(&bytes, options) {
                Ok(image) => (image, bytes),
                Err(error) => return Err(Error::unreadable(self.describe(index), error)),
            },
        };
        let Some(stated) = self.size(index).filter(|&stated| stated != image.size()) else {
            return Ok(image);
        };
        let ([width, height], [stated_width, stated_height]) = (image.size(), stated);
        let otherwise = DecodeOptions { exif_rotation: !options.exif_rotation };
        let cause = match decoded_size(&bytes, otherwise).is_ok_and(|size| size == stated) {
            true => format!(", as it is with `data.exif_rotation = {}`", otherwise.exif_rotation),
            false => String::new(),
        };
        Err(Error::unreadable(
            self.describe(index),
            format!(
                "the image is {width} × {height}, but its annotation says {stated_width} × {stated_height}{cause}"
            ),
        ))
    }
}

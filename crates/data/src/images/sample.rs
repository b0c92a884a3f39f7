use super::image::check_size;
use super::{Affine, BoundingBox, Filter, Image, Window};
use crate::{Error, Result, SampleKey};

/// What a model should make of an image.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Target {
    /// Nothing is known, as in prediction.
    None,
    /// The number of its class.
    Class(u32),
    /// The text in it.
    Text(String),
    /// The objects in it, which may be none.
    Boxes(Vec<BoundingBox>),
}

impl Target {
    /// The class, if that is what this is.
    pub fn class(&self) -> Option<u32> {
        if let Self::Class(class) = self { Some(*class) } else { None }
    }

    /// The boxes, of which other targets have none.
    pub fn boxes(&self) -> &[BoundingBox] {
        if let Self::Boxes(boxes) = self { boxes } else { &[] }
    }
}

/// An image and its target on their way through the transforms.
///
/// The methods change the geometry of both together. Boxes are cut off at the new border, and
/// dropped if less than a pixel's width or height remains. After a crop, a flip or a warp, earlier
/// padding counts as part of the image.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// Which use of which sample this is.
    pub key: SampleKey,
    /// The pixels.
    pub image: Image,
    /// The label.
    pub target: Target,
    /// The width and height before any transform.
    pub original_size: [usize; 2],
    /// The width and height without the padding at the right and the bottom.
    pub unpadded_size: [usize; 2],
    /// The share of the width that is not padding.
    pub valid_ratio: f64,
    /// From the original image to this one. Its inverse takes predictions back.
    pub mapping: Affine,
}

impl Sample {
    /// A sample that no transform has touched.
    pub fn new(key: SampleKey, image: Image, target: Target) -> Self {
        Self {
            key,
            original_size: image.size(),
            unpadded_size: image.size(),
            image,
            target,
            valid_ratio: 1.0,
            mapping: Affine::IDENTITY,
        }
    }

    /// Stretches to a width and height.
    pub fn resize(&mut self, size: [usize; 2], filter: Filter) -> Result<()> {
        let [x, y] = [0, 1].map(|axis| size[axis] as f64 / self.image.size()[axis] as f64);
        // As happens to an image that is thousands of times as wide as high.
        check_size(size[0], size[1])
            .map_err(|error| Error::unreadable("", format!("in resizing, {error}")))?;
        self.image = self.image.resize(size[0], size[1], filter)?;
        let ([width, height], valid_ratio) = (self.unpadded_size, self.valid_ratio);
        self.follow(Affine::scale(x, y));
        self.unpadded_size =
            [width as f64 * x, height as f64 * y].map(|side| side.round() as usize);
        self.valid_ratio = valid_ratio;
        Ok(())
    }

    /// Keeps a window. What lies outside the image gets the colour `fill`.
    pub fn crop(&mut self, window: Window, fill: [u8; 3]) -> Result<()> {
        self.image = self.image.crop(window, fill)?;
        self.follow(Affine::shift(-window.left as f64, -window.top as f64));
        Ok(())
    }

    /// Extends the right and the bottom to at least this width and height.
    pub fn pad(&mut self, size: [usize; 2], fill: [u8; 3]) -> Result<()> {
        let size = [0, 1].map(|axis| size[axis].max(self.image.size()[axis]));
        if size != self.image.size() {
            self.valid_ratio *= self.image.width() as f64 / size[0] as f64;
            self.image = self.image.crop(Window::of(size), fill)?;
        }
        Ok(())
    }

    /// Swaps left and right.
    pub fn flip_horizontally(&mut self) {
        self.image.flip_horizontally();
        self.follow(Affine([[-1.0, 0.0, self.image.width() as f64], [0.0, 1.0, 0.0]]));
    }

    /// Swaps top and bottom.
    pub fn flip_vertically(&mut self) {
        self.image.flip_vertically();
        self.follow(Affine([[1.0, 0.0, 0.0], [0.0, -1.0, self.image.height() as f64]]));
    }

    /// Moves every point by `map` within the same frame, taking the nearest pixel.
    pub fn warp(&mut self, map: Affine, fill: [u8; 3]) {
        self.image = self.image.warp(map, fill);
        self.follow(map);
    }

    /// Brings all else in step with an image that `map` has just changed.
    fn follow(&mut self, map: Affine) {
        self.mapping = self.mapping.then(map);
        (self.unpadded_size, self.valid_ratio) = (self.image.size(), 1.0);
        if let Target::Boxes(boxes) = &mut self.target {
            let moved = |old: &BoundingBox| BoundingBox { edges: map.edges(old.edges), ..*old };
            let frame = Window::of(self.image.size());
            *boxes = boxes.iter().filter_map(|old| moved(old).cut_to(frame)).collect();
        }
    }
}

//! Mixup and CutMix, which join each sample of a shard's batch with the one before it.

use super::{BoundingBox, Sample, Target, Window};
use crate::{Error, Result, Rng};

/// Of a box that CutMix's patch covers by more than this, too little shows to be found.
const MOST_COVERED: f32 = 0.75;

/// A way to mix a shard's batch, with a weight drawn from Beta(`alpha`, `alpha`).
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Mix {
    /// Blends whole images. A sample gets the boxes of both.
    Mixup { alpha: f64, probability: f64 },
    /// Pastes a patch, with the parts of boxes in it. A box that it mostly covers is dropped.
    CutMix { alpha: f64, probability: f64 },
}

/// What was drawn for one batch.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Mixing {
    /// The share that is the sample's own.
    pub weight: f64,
    /// What is taken from the partner. Without it, the images are blended.
    patch: Option<Window>,
}

pub(super) fn partner(sample: usize, samples: usize) -> usize {
    (sample + samples - 1) % samples
}

impl Mixing {
    /// Picks one of `mixes`, and then decides by its probability.
    pub fn draw(mixes: &[Mix], [width, height]: [usize; 2], rng: &mut Rng) -> Result<Option<Self>> {
        let Some(&mix) = mixes.get(rng.below(mixes.len())) else { return Ok(None) };
        let (Mix::Mixup { alpha, probability } | Mix::CutMix { alpha, probability }) = mix;
        let weight = rng.beta(alpha);
        if weight.is_nan() {
            return Err(Error::other(format!("a mix needs an `alpha` above 0, not {alpha}")));
        }
        if !rng.chance(probability) {
            return Ok(None);
        }
        if let Mix::Mixup { .. } = mix {
            return Ok(Some(Self { weight, patch: None }));
        }
        let [columns, rows] = [width, height].map(|side| {
            let (middle, half) = (rng.below(side), (1.0 - weight).sqrt() * side as f64 / 2.0);
            middle.saturating_sub(half as usize)..side.min(middle + half as usize)
        });
        let (left, top) = (columns.start as isize, rows.start as isize);
        let patch = Window { left, top, width: columns.len(), height: rows.len() };
        let weight = 1.0 - (patch.width * patch.height) as f64 / (width * height) as f64;
        Ok(Some(Self { weight, patch: Some(patch) }))
    }

    pub fn mix_boxes(&self, samples: &mut [Sample]) {
        let before: Vec<_> = samples.iter().map(|sample| sample.target.boxes().to_vec()).collect();
        for (number, sample) in samples.iter_mut().enumerate() {
            let Target::Boxes(boxes) = &mut sample.target else { continue };
            let theirs = &before[partner(number, before.len())];
            let Some(patch) = self.patch else {
                boxes.extend(theirs);
                continue;
            };
            let shows = |own: &BoundingBox| own.within(patch).area() <= MOST_COVERED * own.area();
            boxes.retain(shows);
            boxes.extend(theirs.iter().filter_map(|theirs| theirs.cut_to(patch)));
        }
    }

    /// `pixels` holds images of `image_length` values, in planes of `size`.
    pub fn mix_pixels(&self, pixels: &mut [f32], image_length: usize, size: [usize; 2]) {
        let [columns, rows] = self.patch.unwrap_or(Window::of(size)).overlap(size);
        let [own_share, their_share] = [self.weight, 1.0 - self.weight].map(|share| share as f32);
        // The previous image's values from before it was mixed.
        let mut carried = pixels[pixels.len() - image_length..].to_vec();
        for image in pixels.chunks_mut(image_length) {
            let lines = image.chunks_mut(size[0]).zip(carried.chunks_mut(size[0])).enumerate();
            for (_, (own, theirs)) in lines.filter(|(line, _)| rows.contains(&(line % size[1]))) {
                let (own, theirs) = (&mut own[columns.clone()], &mut theirs[columns.clone()]);
                if self.patch.is_some() {
                    own.swap_with_slice(theirs);
                    continue;
                }
                for (own, theirs) in own.iter_mut().zip(theirs) {
                    (*own, *theirs) = (*own * own_share + *theirs * their_share, *own);
                }
            }
        }
    }
}

//! A picture of one step's batch, drawn from the very values that the model would get.

use isotrain_comm::Shards;
use isotrain_core::{Error, Result};
use isotrain_data::OnError;
use isotrain_data::images::{BoundingBox, Image, ImageBatch, Target};

use super::canvas::{self, INK, LINE_HEIGHT, encode_png, zoomed};
use super::for_task::first_shape;
use super::{Data, loader};

const MOST_TILES: usize = 64;
/// Smaller images are enlarged to about this longer side, and larger ones reduced to the second.
const TILE_SIDES: [usize; 2] = [168, 480];
const SHEET_WIDTH: usize = 1900;
const GAP: usize = 8;
const PAPER: [u8; 3] = [255; 3];

/// What [`Data::preview`] drew.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Preview {
    /// The bytes of a PNG file.
    pub png: Vec<u8>,
    /// A line for each image: its number in the picture, its shard, size, label and file.
    pub legend: Vec<String>,
}

struct Tile {
    picture: Image,
    caption: Vec<String>,
}

impl Data {
    /// Draws up to 64 images of a training or a validation step, counted from 0.
    pub fn preview(&self, step: u64, validation: bool) -> Result<Preview> {
        let (source, loader) = match (validation, &self.splits.val, self.val_dataset()?) {
            (false, ..) => {
                // A first look at a few images should not need another batch size.
                let options = self.recipe.train_loading();
                let is_short = self.splits.train.len() < options.batch_size;
                let options = options.drop_last(options.drop_last && !is_short);
                (&self.splits.train, loader(self.train_dataset()?, options)?)
            }
            (true, Some(val), Some(dataset)) => (val, loader(dataset, self.recipe.val_loading())?),
            (true, ..) => return Err(Error::Setting("the data has no validation images".into())),
        };
        self.check_batch_fits(first_shape(&self.train_dataset()?, OnError::Skip)?, 1, 1)?;
        let shards = Shards::new(self.recipe.shards().unwrap_or(1), 0, 1)?;
        let step = if validation { step % loader.steps_per_epoch() } else { step };
        let mut steps = loader.steps(shards, step..step.saturating_add(1));
        let batches = steps.next().transpose()?.unwrap_or_default();
        for skipped in steps.unreadable() {
            tracing::warn!("skipped {}: {}", skipped.path, skipped.reason);
        }
        let longest = batches.iter().flat_map(|batch| batch.data.shape().into_iter().skip(2)).max();
        let longest = longest.ok_or_else(|| Error::other("no image of this step can be read"))?;
        let zoom = if longest <= TILE_SIDES[1] {
            (TILE_SIDES[0] / longest).max(1) as f64
        } else {
            TILE_SIDES[1] as f64 / longest as f64
        };
        let (names, mut tiles, mut legend) = (self.class_names()?, Vec::new(), Vec::new());
        for batch in &batches {
            let room = MOST_TILES - tiles.len();
            for (mut tile, index) in
                draw(&batch.data, &names, zoom, room)?.into_iter().zip(&batch.indices)
            {
                let ([.., height, width], number) = (batch.data.shape(), tiles.len() + 1);
                let (label, path) = (tile.caption.join(", "), source.describe(*index));
                legend.push(format!(
                    "{number:>2}  shard {}  {width} × {height}  {label}  {path}",
                    batch.shard
                ));
                tile.caption[0].insert_str(0, &format!("{number}: "));
                tiles.push(tile);
            }
        }
        Ok(Preview { png: encode_png(&arrange(&tiles)?)?, legend })
    }
}

fn draw(batch: &ImageBatch, names: &[String], zoom: f64, most: usize) -> Result<Vec<Tile>> {
    let ([_, channels, height, width], values) = (batch.shape(), batch.pixels()?);
    let shares = batch.class_shares(names.len()).unwrap_or_default();
    let images = batch.samples().iter().zip(values.chunks(channels * height * width));
    let tile = |(row, (sample, values)): (usize, (&isotrain_data::images::Sample, &[f32]))| {
        let byte = |at: usize| {
            let (pixel, channel) = (at / channels, at % channels);
            batch.normalize().undo(channel, values[channel * height * width + pixel])
        };
        let bytes = (0..values.len()).map(byte).collect();
        let mut picture = zoomed(&Image::new(width, height, channels, bytes)?.into_rgb(), zoom)?;
        sample.target.boxes().iter().for_each(|found| mark(&mut picture, found, names, zoom));
        let caption = match &sample.target {
            Target::Class(_) => mixed_classes(&shares[row * names.len()..], names),
            Target::Text(text) => vec![text.clone()],
            other => vec![format!("{} box(es)", other.boxes().len())],
        };
        Ok(Tile { picture, caption })
    };
    images.enumerate().take(most).map(tile).collect()
}

fn mixed_classes(shares: &[f32], names: &[String]) -> Vec<String> {
    let mut present: Vec<_> = shares.iter().zip(names).filter(|(share, _)| **share > 0.0).collect();
    present.sort_by(|a, b| b.0.total_cmp(a.0));
    match present[..] {
        [(_, only)] => vec![only.clone()],
        _ => present.iter().map(|(share, name)| format!("{share:.2} {name}")).collect(),
    }
}

fn mark(picture: &mut Image, found: &BoundingBox, names: &[String], zoom: f64) {
    let name = names.get(found.class as usize).map_or("", String::as_str);
    let tag = if found.crowd { format!("{name} (crowd)") } else { name.into() };
    canvas::mark(picture, found, &tag, zoom);
}

fn arrange(tiles: &[Tile]) -> Result<Image> {
    let most = |measure: fn(&Tile) -> usize| tiles.iter().map(measure).max().unwrap_or(0);
    let width = most(|tile| tile.picture.width()).max(TILE_SIDES[0]);
    let height = most(|tile| tile.picture.height() + tile.caption.len() * LINE_HEIGHT);
    let columns = (SHEET_WIDTH / (width + GAP)).min(8).min(tiles.len()).max(1);
    let (across, down) = (width + GAP, height + GAP);
    let rows = tiles.len().div_ceil(columns);
    let mut sheet = Image::filled(GAP + columns * across, GAP + rows * down, 3, PAPER)?;
    for (at, Tile { picture, caption }) in tiles.iter().enumerate() {
        let [left, top] =
            [at % columns * across, at / columns * down].map(|at| (GAP + at) as isize);
        canvas::paste(&mut sheet, picture, [left, top]);
        for (line, text) in caption.iter().enumerate() {
            let top = top + (picture.height() + 1 + line * LINE_HEIGHT) as isize;
            canvas::write(&mut sheet, &canvas::shortened(text, width), [left, top], INK);
        }
    }
    Ok(sheet)
}

//! Grids of a generator's images.

use isotrain::data::SampleKey;
use isotrain::data::images::Image;
use isotrain::files::{copy_tensors, write_atomically};
use isotrain::tch::nn::{ModuleT, VarStore};
use isotrain::tch::{self, Device, Kind, Tensor};
use isotrain::{Error, Hook, NamedTensors, Result, RunState};

use super::model::{GENERATOR, generator};
use crate::models::Generator;
use crate::{Run, SAMPLES_FOLDER, TaskName, Weights};
use isotrain_recipe_core::data::canvas::{encode_png, paste, zoomed};

const EPOCH_SAMPLES: usize = 64;
/// Smaller images are enlarged towards this side.
const TILE_SIDE: usize = 96;
const GAP: usize = 4;

/// Draws `count` images from a GAN's run, and returns their grid as the bytes of a PNG file.
///
/// Each image depends on `seed` and its place alone. By default the weights are the moving
/// average, if the run keeps one.
pub fn sample(run: &Run, weights: Option<&Weights>, count: usize, seed: u64) -> Result<Vec<u8>> {
    if run.recipe.task() != TaskName::Generation {
        let (folder, task) = (run.folder.display(), run.recipe.task());
        return Err(Error::Setting(format!(
            "only a GAN can be sampled, and {folder} is a run of {task}"
        )));
    }
    let usual = if run.recipe.train.ema_decay.is_some() { Weights::Ema } else { Weights::Last };
    isotrain_core::step::check_openmp_grants(run.recipe.train.threads)?;
    tch::set_num_threads(run.recipe.train.threads as i32);
    SampleGrids::new(run)?.draw(&run.weights(weights.unwrap_or(&usual))?, count, seed)
}

/// As a hook, it draws from the same noise after each epoch. It has a generator of its own.
pub(super) struct SampleGrids {
    generator: Generator,
    variables: NamedTensors,
    latent_size: usize,
    image: [usize; 3],
    /// The step after which the last grid was due.
    due_at: Option<u64>,
}

impl SampleGrids {
    pub fn new(run: &Run) -> Result<Self> {
        let vs = VarStore::new(Device::Cpu);
        Ok(Self {
            generator: generator(run, &vs.root(), None)?,
            variables: vs.variables().into_iter().collect(),
            latent_size: run.recipe.gan.latent_size,
            image: run.input.map(|side| side as usize),
            due_at: None,
        })
    }

    fn draw(&self, weights: &NamedTensors, count: usize, seed: u64) -> Result<Vec<u8>> {
        let own = weights.iter().filter(|(name, _)| name.starts_with(GENERATOR));
        let own = own.map(|(name, tensor)| (name.clone(), tensor.shallow_clone())).collect();
        copy_tensors(&self.variables, &own)?;

        let [_, height, width] = self.image;
        let zoom = (TILE_SIDE / width.max(height)).max(1);
        let columns = ((count as f64).sqrt().ceil() as usize).max(1);
        let [across, down] = [width, height].map(|side| side * zoom + GAP);
        let mut grid = Image::filled(
            GAP + columns * across,
            GAP + count.div_ceil(columns) * down,
            3,
            [255; 3],
        )?;
        for place in 0..count {
            let corner = [place % columns * across, place / columns * down];
            let tile = zoomed(&self.image(seed, place)?.into_rgb(), zoom as f64)?;
            paste(&mut grid, &tile, corner.map(|at| (GAP + at) as isize));
        }
        Ok(encode_png(&grid)?)
    }

    fn image(&self, seed: u64, place: usize) -> Result<Image> {
        let mut key = SampleKey::new(place);
        key.seed = seed;
        let mut rng = key.rng();
        let latent = Vec::from_iter((0..self.latent_size).map(|_| rng.normal() as f32));
        let latent = Tensor::f_from_slice(&latent)?.f_unsqueeze(0)?;
        let pixels =
            tch::no_grad(|| self.generator.forward_t(&latent, false)).f_permute([0, 2, 3, 1])?;
        let bytes = ((pixels + 1.0) * 127.5).f_round()?.f_to_kind(Kind::Uint8)?.f_flatten(0, -1)?;
        let [channels, height, width] = self.image;
        Ok(Image::new(width, height, channels, Vec::try_from(bytes)?)?)
    }
}

impl Hook for SampleGrids {
    fn waits_for_steps(&self) -> bool {
        false
    }

    /// A lost rank 0 may not have drawn its grid. That shows before the next step changes anything.
    fn after_ranks_changed(&mut self, run: &mut RunState) -> Result<()> {
        let is_due = self.due_at == Some(run.step()) && run.step_in_epoch() > 0;
        if is_due { self.after_train_epoch(run) } else { Ok(()) }
    }

    fn after_train_epoch(&mut self, run: &mut RunState) -> Result<()> {
        self.due_at = Some(run.step());
        let Some(folder) = run.work_dir().filter(|_| run.group().is_master()) else {
            return Ok(());
        };
        let folder = folder.join(SAMPLES_FOLDER);
        isotrain_core::ownership::check(&folder)?;
        std::fs::create_dir_all(&folder)
            .map_err(|error| Error::other(format!("cannot make {}: {error}", folder.display())))?;
        let grid = self.draw(run.ema_weights().unwrap_or(run.weights()), EPOCH_SAMPLES, 0)?;
        write_atomically(&folder.join(format!("epoch-{:04}.png", run.epoch())), &grid)
    }
}

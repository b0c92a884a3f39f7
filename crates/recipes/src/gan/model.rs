//! The two losses: the non-saturating logistic ones, with R1 on the real images.

use isotrain::cross_shard::{CrossShard, MinibatchStdDev};
use isotrain::tch::nn::{self, ModuleT};
use isotrain::tch::{Kind, Tensor};
use isotrain::{Device, Error, Model, Result, StepInfo, StepOutput};

use crate::models::{Discriminator, Generator};
use crate::{Recipe, Run};

/// The names of the phases, and of the parts that they train.
pub(super) const DISCRIMINATOR: &str = "discriminator";
pub(super) const GENERATOR: &str = "generator";

pub(crate) struct GanModel {
    generator: Generator,
    discriminator: Discriminator,
    image: [i64; 3],
    latent_size: i64,
    r1_gamma: f64,
    r1_every: u64,
}

pub(super) fn generator(
    run: &Run,
    path: &nn::Path,
    across: Option<&CrossShard>,
) -> Result<Generator> {
    Generator::new(&(path / GENERATOR), run.recipe.gan.latent_size as i64, run.input, across)
}

impl GanModel {
    pub(super) fn new(run: &Run, path: &nn::Path, across: Option<&CrossShard>) -> Result<Self> {
        let Recipe { gan, model, .. } = &run.recipe;
        let mut stddev = MinibatchStdDev::new("discriminator.stddev", gan.group_size);
        if let Some(across) = across.filter(|_| gan.sync_groups > 0) {
            stddev = stddev.sync_std(across, Some(gan.sync_groups));
        }
        Ok(Self {
            generator: generator(run, path, across.filter(|_| model.sync_batch_norm))?,
            discriminator: Discriminator::new(&(path / DISCRIMINATOR), run.input, stddev)?,
            image: run.input,
            latent_size: gan.latent_size as i64,
            r1_gamma: gan.r1_gamma,
            r1_every: gan.r1_every,
        })
    }

    fn judge(&self, images: &Tensor) -> Result<Tensor> {
        let logits = self.discriminator.judge(images).map_err(|error| match error {
            Error::Setting(problem) => Error::Setting(format!(
                "{problem}\nhint: make `gan.sync_groups` and each shard's batch multiples of `gan.group_size`"
            )),
            other => other,
        });
        Ok(logits?.f_to_kind(Kind::Float)?)
    }

    fn discriminator_step(
        &self,
        real: &Tensor,
        on_fake: &Tensor,
        info: &StepInfo,
    ) -> Result<StepOutput> {
        let penalises = self.r1_gamma > 0.0 && info.step.is_multiple_of(self.r1_every);
        let real = real.f_detach()?.f_set_requires_grad(penalises)?;
        let (on_real, images) = (self.judge(&real)?, info.samples as f64);
        let loss = (on_fake.f_softplus()? + on_real.f_neg()?.f_softplus()?).f_sum(Kind::Float)?;
        let output = if penalises {
            let slopes =
                Tensor::f_run_backward(&[on_real.f_sum(Kind::Float)?], &[&real], true, true)?;
            let r1 = slopes[0].f_square()?.f_sum(Kind::Float)?;
            let weight = self.r1_gamma / 2.0 * self.r1_every as f64;
            StepOutput::sum(loss + &r1 * weight, images).log_ratio("r1", r1, images)
        } else {
            StepOutput::sum(loss, images)
        };
        let belief = |logits: &Tensor| logits.f_detach()?.f_sigmoid()?.f_sum(Kind::Float);
        Ok(output.log_ratio("real", belief(&on_real)?, images).log_ratio(
            "fake",
            belief(on_fake)?,
            images,
        ))
    }
}

impl Model for GanModel {
    type Batch = Tensor;

    fn train_step(&self, real: &Tensor, info: &StepInfo) -> Result<StepOutput> {
        let (images, channels, height, width) = real.size4()?;
        if [channels, height, width] != self.image {
            let [_, first_height, first_width] = self.image;
            return Err(Error::Setting(format!(
                "a GAN needs images of one size, and some are {first_width} × {first_height}, others {width} × {height}\n\
                 hint: end `data.train_transforms` with a crop"
            )));
        }
        // The engine seeds this draw, and only the phase's own part takes gradients.
        let latents = Device::of(real)
            .zeros(&[images, self.latent_size], Kind::Float)?
            .f_normal_(0.0, 1.0)?;
        let on_fake = self.judge(&self.generator.forward_t(&latents, true))?;
        match info.phase {
            DISCRIMINATOR => self.discriminator_step(real, &on_fake, info),
            _ => Ok(StepOutput::sum(
                on_fake.f_neg()?.f_softplus()?.f_sum(Kind::Float)?,
                images as f64,
            )),
        }
    }
}

//! Starts a classifier's new head from a linear probe: logistic regression on the features of the
//! starting weights.
//!
//! A random head sends gradients into the network that spoil good features, and a few dozen images
//! cannot mend those.

use isotrain::data::{Dataset, Loader, class_tensors_on};
use isotrain::files::copy_tensors;
use isotrain::nested::to_cpu;
use isotrain::tch::{self, Kind, Tensor};
use isotrain::{Error, NamedTensors, ProcessGroup, ReduceOp, Result, Shards};
use isotrain_recipe_core::data::loader;

use super::Classification;
use crate::{Data, ModelName, Run};

/// The images are drawn from the training set. With more, a run has steps enough to learn its head.
const MOST_IMAGES: usize = 2048;
/// With more, many classes would have no image.
const MOST_CLASSES: usize = 1000;
const MOST_ITERATIONS: f64 = 500.0;

pub(crate) struct LinearProbe {
    images: Loader<(Tensor, Tensor)>,
    /// The name of the model's last layer.
    pub head: &'static str,
}

impl LinearProbe {
    /// If the recipe asks for one.
    pub fn of(run: &Run, data: &Data) -> Result<Option<Self>> {
        let (recipe, classes) = (&run.recipe, run.classes.len());
        if !recipe.model.probe_head || recipe.starting_weights().is_none() || classes > MOST_CLASSES
        {
            return Ok(None);
        }
        let dataset = data.unaugmented_dataset()?;
        recipe.check_input(run.input, recipe.input_shape(&dataset)?)?;
        // A mere sample of many images would miss rare classes.
        let mut options = recipe.val_loading().shuffle(true).balanced(dataset.len() > MOST_IMAGES);
        // One shard's batch is known to fit in memory.
        options.batch_size = (options.batch_size / recipe.shards().unwrap_or(1)).clamp(1, 32);
        let head = match recipe.model.name {
            Some(ModelName::LeNet) => "fc3",
            Some(name) if name.is_resnet() => "fc",
            _ => "head",
        };
        let images = loader(dataset.map(class_tensors_on(run.device, classes)), options)?;
        Ok(Some(Self { images, head }))
    }

    /// Sets the head among the model's `variables`. Every rank must call it.
    pub fn fit(&self, run: &Run, group: &ProcessGroup, variables: &NamedTensors) -> Result<()> {
        let names = ["weight", "bias"].map(|part| format!("{}.{part}", self.head));
        let (features, labels) = self.features(run, group, variables, &names)?;
        if labels.numel() == 0 || features.f_isfinite()?.f_all()?.f_int64_value(&[])? == 0 {
            return Ok(());
        }
        if group.is_master() {
            let fitted = logistic_regression(&features, &labels, run.classes.len() as i64)?;
            for (name, values) in names.iter().zip(fitted) {
                variables[name].f_detach()?.f_copy_(&values)?;
            }
            tracing::info!("the head starts from a linear probe on {} images", labels.numel());
        }
        names.iter().try_for_each(|name| Ok(group.broadcast(&mut variables[name].f_detach()?, 0)?))
    }

    /// Each batch is computed by one rank, so the result does not depend on their number.
    fn features(
        &self,
        run: &Run,
        group: &ProcessGroup,
        variables: &NamedTensors,
        [weight, bias]: &[String; 2],
    ) -> Result<(Tensor, Tensor)> {
        // A copy of the model, whose head passes its input on.
        let (width, float) = (variables[weight].size()[1], (Kind::Float, tch::Device::Cpu));
        let mut headless = run.clone();
        headless.info.classes = vec![String::new(); width as usize];
        let net = headless.wrap_model::<Classification>(&ProcessGroup::single(), false)?;
        let mut weights = NamedTensors::from_iter(
            variables.iter().map(|(name, own)| (name.clone(), own.detach())),
        );
        weights.insert(weight.clone(), Tensor::f_eye(width, float)?);
        weights.insert(bias.clone(), Tensor::f_zeros([width], float)?);
        copy_tensors(net.weights(), &weights)?;

        let size = self.images.options().batch_size;
        let batches = self.images.steps_per_epoch().min((MOST_IMAGES / size) as u64);
        // A row has an image's features, and then its class from 1. A skipped image leaves zeros.
        let mut rows = Tensor::f_zeros([batches as i64 * size as i64, width + 1], float)?;
        let own = isotrain_comm::even_cut(batches as usize, group.world_size(), group.rank());
        let loaded = self.images.steps(Shards::new(1, 0, 1)?, own.start as u64..own.end as u64);
        for (number, step) in own.zip(loaded) {
            for batch in
                step.map_err(in_probe)?.into_iter().filter(|batch| !batch.indices.is_empty())
            {
                let (images, classes) = &batch.data;
                let parts = [net.forward(images)?, classes.f_add_scalar(1)?.f_unsqueeze(1)?];
                let parts = parts.iter().map(|part| Ok(to_cpu(part)?.f_to_kind(Kind::Float)?));
                let values = Tensor::f_cat(&parts.collect::<Result<Vec<_>>>()?, 1)?;
                rows.f_narrow(0, (number * size) as i64, values.size()[0])?.f_copy_(&values)?;
            }
        }
        group.all_reduce(&mut rows, ReduceOp::Sum)?;
        let rows = rows.f_index_select(0, &rows.f_select(1, width)?.f_nonzero()?.f_view([-1])?)?;
        let labels = rows.f_select(1, width)?.f_to_kind(Kind::Int64)?.f_sub_scalar(1)?;
        // Adding zero gives a negative zero the sign that a sum over several ranks gives it.
        Ok((rows.f_narrow(1, 0, width)?.f_add_scalar(0)?, labels))
    }
}

fn in_probe(error: isotrain::data::Error) -> Error {
    match error {
        isotrain::data::Error::Unreadable { .. } => error.into(),
        _ => Error::Setting(format!(
            "`model.probe_head` reads the training images with `data.val_transforms`: {error}"
        )),
    }
}

/// The weight and the bias that minimise the summed cross-entropy plus half the weight's squared
/// norm, by Nesterov's method.
fn logistic_regression(features: &Tensor, labels: &Tensor, classes: i64) -> Result<[Tensor; 2]> {
    let (images, width) = features.size2()?;
    let mean = features.f_mean_dim(0, true, Kind::Float)?;
    let centred = features.f_sub(&mean)?;
    let spread = centred.f_svd(true, false)?.1.f_max()?.f_double_value(&[])?.max(1.0);
    // The bias is the weight of a constant feature, which is as large as the step size allows.
    let constant = spread / (images as f64).sqrt();
    let inputs = centred.f_pad([0, 1], "constant", constant)?;
    let targets = labels.f_one_hot(classes)?.f_to_kind(Kind::Float)?;

    let curvature = spread * spread / 2.0 + 1.0;
    let momentum = (curvature.sqrt() - 1.0) / (curvature.sqrt() + 1.0);
    let mut solution = Tensor::f_zeros([classes, width + 1], (Kind::Float, tch::Device::Cpu))?;
    let mut ahead = solution.copy();
    for _ in 0..(10.0 * curvature.sqrt()).min(MOST_ITERATIONS) as usize {
        let errors = inputs.f_mm(&ahead.f_tr()?)?.f_softmax(1, Kind::Float)?.f_sub(&targets)?;
        let gradient = errors.f_tr()?.f_mm(&inputs)?.f_add(&ahead)?;
        let next = ahead.f_sub(&gradient.f_div_scalar(curvature)?)?;
        ahead = next.f_add(&next.f_sub(&solution)?.f_mul_scalar(momentum)?)?;
        solution = next;
    }
    let weight = solution.f_narrow(1, 0, width)?;
    let bias = solution.f_select(1, width)?.f_mul_scalar(constant)?;
    let bias = bias.f_sub(&weight.f_mv(&mean.f_squeeze_dim(0)?)?)?;
    Ok([weight, bias])
}

//! Image classification: the task that joins a recipe's model to its data.

use std::path::Path;

use isotrain::data::images::{ImageDataset, Normalize, Source, Splits};
use isotrain::data::{self, Dataset, Loader, LoaderOptions, image_tensors};
use isotrain::files::write_atomically;
use isotrain::tch::{self, Device, Tensor, nn};
use isotrain::{
    Classifier, DataParallel, Error, Hook, Length, ParallelOptions, ProcessGroup, Result, RunState,
    Runner, Sgd, Summary,
};

use crate::models::BuiltIn;
use crate::recipe::TransformSpec;
use crate::{ModelName, Recipe};

type Images = Loader<(Tensor, Tensor)>;

/// Trains on this rank of `group`, writes the run to `out`, and returns the last validation.
pub fn train(recipe: &Recipe, group: &ProcessGroup, out: &Path) -> Result<Option<Summary>> {
    let unset = |key: &str| Error::Setting(format!("`{key}` is not set"));
    let root = recipe.data.root.as_ref().ok_or_else(|| unset("data.root"))?;
    let name = recipe.model.name.ok_or_else(|| unset("model.name"))?;
    let (keys, sgd) = (&recipe.train, &recipe.optimizer);
    let length = keys
        .steps
        .map(Length::Steps)
        .or(keys.epochs.map(Length::Epochs))
        .ok_or_else(|| unset("train.epochs"))?;
    let shards = keys.shards.unwrap_or(group.world_size());

    let Splits { classes, train, val, mut notices, .. } = Splits::open(root)?;
    let classes = class_names(recipe, classes)?;
    let training = LoaderOptions::training(keys.batch_size, recipe.seed);
    let (train, image) = open_loader(recipe, train, &recipe.data.train_transforms, training)?;
    let validation = LoaderOptions::validation(keys.batch_size);
    let val = val
        .map(|val| open_loader(recipe, val, &recipe.data.val_transforms, validation))
        .transpose()?;
    match &val {
        Some((_, val_image)) if name == ModelName::LeNet && *val_image != image => {
            return Err(Error::Setting(format!(
                "LeNet takes one size, but training images are {image:?} and validation images {val_image:?}\n\
                 hint: give `data.val_transforms` a resize and a center_crop"
            )));
        }
        Some(_) => {}
        None => notices
            .push(format!("{} has no validation images, so nothing is validated", root.display())),
    }

    // libtorch's generator takes only 32 bits, so the high ones are folded in.
    tch::manual_seed((recipe.seed ^ recipe.seed >> 32) as i64);
    let vs = nn::VarStore::new(Device::Cpu);
    let model = Classifier(BuiltIn::new(name, &vs.root(), image, classes.len() as i64)?);
    let options = ParallelOptions::new(shards)
        .seed(recipe.seed)
        .threads(keys.threads)
        .broadcast_buffers(keys.broadcast_buffers);
    let net = DataParallel::new(model, &vs, group, options)?;
    if group.rank() == 0 {
        notices.iter().for_each(|notice| tracing::warn!("{notice}"));
        tracing::info!(
            "training {name:?} on {} images in {} classes: batch {} in {shards} shard(s) on {} rank(s)",
            train.samples(),
            classes.len(),
            keys.batch_size,
            group.world_size(),
        );
    }

    let optimizer = Sgd::new(sgd.lr)
        .momentum(sgd.momentum)
        .nesterov(sgd.nesterov)
        .weight_decay(sgd.weight_decay);
    let describe = Describe { recipe: recipe.to_toml().map_err(Error::other)?, classes };
    let mut runner = Runner::new(net, optimizer, train, length)
        .work_dir(out)
        .log_every(recipe.log.every_steps)
        .hook(describe);
    if let Some((val, _)) = val {
        runner = runner.validate_on(val);
    }
    Ok(runner.run()?.1)
}

fn class_names(recipe: &Recipe, found: Vec<String>) -> Result<Vec<String>> {
    match &recipe.data.classes {
        None => Ok(found),
        Some(named) if named.len() == found.len() => Ok(named.clone()),
        Some(named) => Err(Error::Setting(format!(
            "`data.classes` has {} names, but the data has {} classes",
            named.len(),
            found.len()
        ))),
    }
}

/// Returns the loader, and the channels, height and width of its images.
fn open_loader(
    recipe: &Recipe,
    source: Box<dyn Source>,
    transforms: &[TransformSpec],
    options: LoaderOptions,
) -> Result<(Images, [i64; 3])> {
    let keys = &recipe.data;
    let transforms = transforms
        .iter()
        .map(|spec| spec.build(keys.size).map_err(Error::Setting))
        .collect::<Result<_>>()?;
    let normalize = Normalize::new(&keys.mean, &keys.std, source.channels()).map_err(|error| {
        Error::Setting(format!("`data.mean` and `data.std` do not suit the data: {error}"))
    })?;
    let dataset = ImageDataset::new(source, transforms, normalize);
    let image = dataset.image_shape()?.map(|size| size as i64);
    match Loader::new(dataset.map(image_tensors), options.workers(keys.workers)) {
        Err(error @ data::Error::TooFewSamples { .. }) => {
            Err(Error::Setting(format!("{error}\nhint: lower train.batch_size")))
        }
        loader => Ok((loader?, image)),
    }
}

/// Writes what a run's folder needs to be understood later.
struct Describe {
    recipe: String,
    classes: Vec<String>,
}

impl Hook for Describe {
    fn before_run(&mut self, run: &mut RunState) -> Result<()> {
        let Some(folder) = run.work_dir().filter(|_| run.group().rank() == 0) else {
            return Ok(());
        };
        let classes = serde_json::to_string_pretty(&self.classes).map_err(Error::other)? + "\n";
        write_atomically(&folder.join(CLASSES_FILE), classes.as_bytes())?;
        write_atomically(&folder.join(RECIPE_FILE), self.recipe.as_bytes())
    }
}

const CLASSES_FILE: &str = "classes.json";
const RECIPE_FILE: &str = "recipe.toml";

/// The files that [`train`] writes to a run's folder.
pub const RUN_FILES: [&str; 4] =
    [isotrain::WEIGHTS_FILE, isotrain::LOG_FILE, RECIPE_FILE, CLASSES_FILE];

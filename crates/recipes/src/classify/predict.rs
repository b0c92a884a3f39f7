use std::path::Path;

use isotrain::data::images::{Image, Source, read_image};
use isotrain::data::{self, LoaderOptions};
use isotrain::files::copy_tensors;
use isotrain::tch::Kind;
use isotrain::{Error, ProcessGroup, Result, Shards};
use serde::Serialize;

use super::parts::{Net, dataset, loader};
use crate::{Run, Weights};

/// A trained model that classifies image files.
pub struct Predictor {
    run: Run,
    net: Net,
}

/// A class, and the probability that the model gives it.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Guess {
    pub label: String,
    pub score: f64,
}

impl Predictor {
    /// Loads a run's weights into its model.
    pub fn new(mut run: Run, weights: &Weights) -> Result<Self> {
        run.recipe.data.workers = 0;
        let net = run.wrap_model(&ProcessGroup::single())?;
        copy_tensors(net.weights(), &run.weights(weights)?)?;
        Ok(Self { run, net })
    }

    /// The `count` likeliest classes of an image, which is prepared as in validation.
    ///
    /// If the recipe has no validation transforms, it is resized to the model's input.
    pub fn predict(&self, path: &Path, count: usize) -> Result<Vec<Guess>> {
        let Run { recipe, classes, input: [channels, height, width], .. } = &self.run;
        let image = read_image(path)?;
        let mut image = if *channels == 1 { image.into_grey() } else { image };
        if recipe.data.val_transforms.is_empty() {
            image = image.resize(*width as usize, *height as usize)?;
        }
        let one = dataset(
            recipe,
            Box::new(One(image, path.display().to_string())),
            &recipe.data.val_transforms,
        )?;
        let batch = loader(recipe, one, LoaderOptions::validation(1))?
            .epoch(Shards::new(1, 0, 1)?, 0)
            .next();
        let (pixels, _) =
            batch.ok_or_else(|| Error::other("the loader gave no batch"))??.remove(0).data;
        let (_, channels, height, width) = pixels.size4()?;
        self.run.check_input([channels, height, width])?;

        let scores = Vec::<f64>::try_from(
            self.net.forward(&pixels)?.f_softmax(1, Kind::Double)?.f_squeeze_dim(0)?,
        )?;
        let mut guesses: Vec<_> = classes
            .iter()
            .zip(scores)
            .map(|(label, score)| Guess { label: label.clone(), score })
            .collect();
        guesses.sort_by(|a, b| b.score.total_cmp(&a.score));
        guesses.truncate(count);
        Ok(guesses)
    }
}

/// An image and its name.
struct One(Image, String);

impl Source for One {
    fn labels(&self) -> &[u32] {
        &[0]
    }

    fn channels(&self) -> usize {
        self.0.channels()
    }

    fn image(&self, _: usize) -> data::Result<Image> {
        Ok(self.0.clone())
    }

    fn describe(&self, _: usize) -> String {
        self.1.clone()
    }

    fn fingerprint(&self) -> u64 {
        0
    }
}

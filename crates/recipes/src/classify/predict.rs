use std::path::Path;
use std::sync::Arc;

use isotrain::data::images::{Filter, Image, Source, Stored, Target, read_image};
use isotrain::data::{self, Dataset, ImageTensors, SampleKey};
use isotrain::files::copy_tensors;
use isotrain::tch::Kind;
use isotrain::{ProcessGroup, Result};
use serde::Serialize;

use super::parts::Net;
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
    pub fn new(run: Run, weights: &Weights) -> Result<Self> {
        let net = run.wrap_model(&ProcessGroup::single(), false)?;
        copy_tensors(net.weights(), &run.weights(weights)?)?;
        Ok(Self { run, net })
    }

    /// The `count` likeliest classes of an image, which is prepared as in validation.
    ///
    /// If the recipe has no validation transforms, it is resized to the model's input.
    pub fn predict(&self, path: &Path, count: usize) -> Result<Vec<Guess>> {
        let Run { recipe, classes, input: [channels, height, width], .. } = &self.run;
        let mut image = read_image(path, recipe.decoding())?;
        if recipe.data.val_transforms.is_empty() {
            image = if *channels == 1 { image.into_grey() } else { image };
            image = image.resize(*width as usize, *height as usize, Filter::Antialiased)?;
        }
        let one = Arc::new(One(image, path.display().to_string()));
        let one = recipe.dataset(one, *channels as usize, &recipe.data.val_transforms)?;
        let pixels = ImageTensors::new(one.collate(vec![one.sample(&SampleKey::new(0))?])?)?.images;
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
    fn len(&self) -> usize {
        1
    }

    fn read(&self, _: usize) -> data::Result<Stored> {
        Ok(Stored::Pixels(self.0.clone()))
    }

    fn target(&self, _: usize) -> Target {
        Target::None
    }

    fn describe(&self, _: usize) -> String {
        self.1.clone()
    }
}

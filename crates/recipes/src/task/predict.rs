use std::path::Path;
use std::sync::Arc;

use isotrain::Result;
use isotrain::data::images::{Filter, Image, Source, Stored, Target, read_image};
use isotrain::data::{self, Dataset, ImageTensors, SampleKey};
use serde::Serialize;

use super::{Task, with_task};
use crate::{Detected, Run, RunInfo, TaskName, Weights};

/// A trained model that is applied to image files.
pub struct Predictor {
    run: Run,
    apply: Apply,
}

type Apply = Box<dyn Fn(&Run, &ImageTensors) -> Result<Prediction>>;

/// What a model makes of an image.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Prediction {
    /// Every class, the likeliest first.
    Classes(Vec<Guess>),
    /// The text.
    Text(Guess),
    /// Up to 100 objects, the likeliest first.
    Boxes(Vec<Detected>),
}

/// A class or a text, and the probability that the model gives it.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[allow(missing_docs)]
#[non_exhaustive]
pub struct Guess {
    pub label: String,
    pub score: f64,
}

fn load<T: Task>(run: &Run, weights: &Weights) -> Result<Apply> {
    let net = run.load_model::<T>(weights)?;
    Ok(Box::new(move |run, image| T::predict(run, &net, image)))
}

impl Predictor {
    /// Loads a run's weights into its model.
    pub fn new(run: Run, weights: &Weights) -> Result<Self> {
        if run.recipe.task() == TaskName::Generation {
            return Err(crate::gan::only_samples());
        }
        Ok(Self { apply: with_task!(run.recipe, load(&run, weights))?, run })
    }

    /// Applies the model to an image, which is prepared as in validation.
    ///
    /// If a classifier's recipe has no validation transforms, it is resized to the model's input.
    pub fn predict(&self, path: &Path) -> Result<Prediction> {
        let RunInfo { recipe, input: [channels, height, width], .. } = &self.run.info;
        let mut image = read_image(path, recipe.decoding())?;
        if recipe.task() == TaskName::Classification && recipe.data.val_transforms.is_empty() {
            image = if *channels == 1 { image.into_grey() } else { image };
            image = image.resize(*width as usize, *height as usize, Filter::Antialiased)?;
        }
        let source = Arc::new(SingleImage(image, isotrain_comm::wording::spelled(path)));
        let dataset = recipe.dataset(source, *channels as usize, &recipe.data.val_transforms)?;
        let batch = ImageTensors::new(dataset.collate(vec![dataset.sample(&SampleKey::new(0))?])?)?;
        let (_, channels, height, width) = batch.images.size4()?;
        recipe.check_input(self.run.input, [channels, height, width])?;
        (self.apply)(&self.run, &batch)
    }

    /// The bytes of a PNG file of the image at `path`, with these boxes on it.
    pub fn draw(&self, path: &Path, boxes: &[Detected]) -> Result<Vec<u8>> {
        crate::detect::draw(read_image(path, self.run.recipe.decoding())?, boxes)
    }
}

/// A source that holds one image and its name.
struct SingleImage(Image, String);

impl Source for SingleImage {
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

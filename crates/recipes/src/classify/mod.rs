//! Image classification: the task that joins a recipe's model to its data.

mod details;
mod evaluate;
mod parts;
mod predict;
mod train;

pub use details::{ClassScore, Details};
pub(crate) use details::{DETAILS_FILE, Mistake};
pub use evaluate::{Evaluation, evaluate};
pub use predict::{Guess, Predictor};
pub use train::{TrainOptions, Trained, train};

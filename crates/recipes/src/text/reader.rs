//! The CRNN's training and validation steps.

use isotrain::data::ImageTensors;
use isotrain::tch::nn::ModuleT;
use isotrain::tch::{Device, Kind, Reduction, Tensor};
use isotrain::{Model, Outputs, Result, StepInfo, StepOutput};
use isotrain_recipe_core::alphabet::{Alphabet, BLANK, filled_width, frames_needed, text};

use crate::Guess;
use crate::models::Crnn;

/// A validation's output: the likeliest class of each frame, with blanks beyond a line's end.
const FRAMES: &str = "frames";

#[derive(Debug)]
pub(crate) struct Reader {
    crnn: Crnn,
    alphabet: Alphabet,
}

/// What was read in each line of a validation.
pub(super) fn texts(outputs: &Outputs, alphabet: &Alphabet) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for frames in outputs.batches().iter().filter_map(|batch| batch.get(FRAMES)) {
        texts.extend(Vec::<Vec<i64>>::try_from(frames)?.iter().map(|line| alphabet.decode(line)));
    }
    Ok(texts)
}

/// The sum of the lines' negative log-likelihoods. A line too short for its text adds nothing.
fn ctc(logits: &Tensor, targets: &[Vec<i64>], lengths: &[i64]) -> Result<Tensor> {
    // CUDA's backward pass of CTC is not deterministic.
    let log_probabilities = logits.f_log_softmax(2, Kind::Float)?.f_to_device(Device::Cpu)?;
    let counts = Vec::from_iter(targets.iter().map(|target| target.len() as i64));
    let targets = Tensor::f_from_slice(&targets.concat())?;
    Ok(Tensor::f_ctc_loss(
        &log_probabilities,
        &targets,
        lengths,
        counts,
        BLANK,
        Reduction::Sum,
        true,
    )?)
}

impl Reader {
    pub(super) fn new(crnn: Crnn, alphabet: Alphabet) -> Self {
        Self { crnn, alphabet }
    }

    /// The greedy reading of one line's logits, and the probability of all ways to spell it.
    pub(super) fn best_guess(&self, logits: &Tensor) -> Result<Guess> {
        let frames = Vec::<i64>::try_from(logits.f_argmax(2, false)?.f_squeeze_dim(1)?)?;
        let label = self.alphabet.decode(&frames);
        let loss = ctc(logits, &[self.alphabet.encode(&label)], &[frames.len() as i64])?;
        Ok(Guess { label, score: (-loss.f_double_value(&[])?).exp().min(1.0) })
    }

    fn step(&self, batch: &ImageTensors, train: bool) -> Result<StepOutput> {
        let labels = Vec::from_iter(batch.info.0.iter().map(|info| text(&info.target)));
        let widths = Vec::from_iter(
            batch.info.0.iter().map(|info| filled_width(info.valid_ratio, info.padded_size[0])),
        );
        let logits = self.crnn.read(&batch.images, &widths, train);
        if labels.is_empty() {
            return Ok(StepOutput::sum(logits.f_sum(Kind::Float)?, 0.0));
        }
        let lengths = Vec::from_iter(widths.into_iter().map(Crnn::frames));
        let targets = Vec::from_iter(labels.iter().map(|label| self.alphabet.encode(label)));
        let fitting = targets
            .iter()
            .zip(&lengths)
            .filter(|(target, length)| frames_needed(target) <= **length);
        let spelled = Vec::from_iter(fitting.map(|(target, _)| target.len()));

        let mut frames = Vec::<Vec<i64>>::try_from(logits.f_argmax(2, false)?.f_transpose(0, 1)?)?;
        let (mut correct, mut edits, mut characters) = (0, 0, 0);
        for ((line, length), label) in frames.iter_mut().zip(&lengths).zip(&labels) {
            line[*length as usize..].fill(BLANK);
            let distance = strsim::levenshtein(label, &self.alphabet.decode(line));
            correct += usize::from(distance == 0);
            edits += distance;
            characters += label.chars().count();
        }
        Ok(StepOutput::sum(ctc(&logits, &targets, &lengths)?, spelled.iter().sum::<usize>() as f64)
            .log_ratio("accuracy", correct as f64, labels.len() as f64)
            .log_ratio("char_error_rate", edits as f64, characters as f64)
            .log_ratio("too_narrow", (labels.len() - spelled.len()) as f64, labels.len() as f64)
            .output(FRAMES, Tensor::from_slice2(&frames)))
    }
}

impl Model for Reader {
    type Batch = ImageTensors;

    fn train_step(&self, batch: &ImageTensors, _: &StepInfo) -> Result<StepOutput> {
        self.step(batch, true)
    }

    fn val_step(&self, batch: &ImageTensors, _: &StepInfo) -> Result<StepOutput> {
        self.step(batch, false)
    }
}

impl ModuleT for Reader {
    fn forward_t(&self, lines: &Tensor, train: bool) -> Tensor {
        self.crnn.forward_t(lines, train)
    }
}

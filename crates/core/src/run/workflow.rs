use crate::{Error, Result};

/// A part of a workflow, which repeats until the run ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Trains for this many epochs.
    TrainEpochs(u64),
    /// Trains for this many steps.
    TrainSteps(u64),
    /// Validates once, on all validation samples.
    Validate,
}

/// After which steps validation is due.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Workflow {
    period: u64,
    /// From 0 to `period`.
    validations: Vec<u64>,
}

impl Workflow {
    pub fn new(stages: &[Stage], steps_per_epoch: u64) -> Result<Self> {
        let mut workflow = Self { period: 0, validations: Vec::new() };
        for stage in stages {
            let steps = match *stage {
                Stage::TrainEpochs(epochs) => epochs.saturating_mul(steps_per_epoch),
                Stage::TrainSteps(steps) => steps,
                Stage::Validate => {
                    workflow.validations.push(workflow.period);
                    continue;
                }
            };
            workflow.period = workflow.period.saturating_add(steps);
        }
        if workflow.period == 0 {
            Err(Error::Setting("a workflow must train for at least one step".into()))
        } else {
            Ok(workflow)
        }
    }

    pub fn validates_after(&self, step: u64) -> bool {
        self.validations
            .iter()
            .any(|&first| step >= first && (step - first).is_multiple_of(self.period))
    }
}

#[cfg(test)]
mod tests {
    use super::Stage::*;
    use super::*;

    #[test]
    fn workflows_repeat() {
        let due = |stages: &[Stage]| {
            let workflow = Workflow::new(stages, 3).unwrap();
            (0..=12).filter(|&step| workflow.validates_after(step)).collect::<Vec<_>>()
        };
        assert_eq!(due(&[TrainEpochs(2), Validate]), [6, 12]);
        assert_eq!(due(&[Validate, TrainSteps(5)]), [0, 5, 10]);
        assert_eq!(due(&[TrainSteps(1), Validate, TrainEpochs(1), Validate]), [1, 4, 5, 8, 9, 12]);
        assert!(Workflow::new(&[Validate], 3).is_err());
    }
}

//! A loop without tensors, which notes what the control asks of it.

use std::path::Path;
use std::time::Duration;

use isotrain_comm::Group;

use super::*;
use crate::checkpoint::Checkpoint;
use crate::identity::Identity;
use crate::step::{StepControl, StepSettings};
use crate::tensor::{HostTensor, Named};
use crate::{Error, Goal, Result};

/// Six steps in epochs of two. The validation after step n scores `scores[n]`.
fn drive(folder: Option<&Path>, options: RunOptions, scores: [f64; 7]) -> (String, Result<()>) {
    drive_run(RunProgress::new(0, 2, 6), folder, options, scores)
}

/// The same in open epochs of one, two and three steps. A dot marks the end of one.
fn drive_open(folder: Option<&Path>, options: RunOptions) -> (String, Result<()>) {
    let open = OpenEpochs { expected_steps: None, max_epochs: Some(3) };
    drive_run(RunProgress::with_open_epochs(0, open, 0), folder, options, [0.0; 7])
}

fn drive_run(
    mut run: RunProgress,
    folder: Option<&Path>,
    options: RunOptions,
    scores: [f64; 7],
) -> (String, Result<()>) {
    let mut steps = StepControl::new(&Group::single(), StepSettings::new(1), 0).unwrap();
    run.work_dir = folder.map(Into::into);
    let identity = Identity::new(1, 6, Default::default(), steps.settings(0), None);
    let (mut control, _) = RunControl::begin(options, identity, &mut run, &mut steps).unwrap();
    let mut actions = String::new();
    loop {
        match control.next(&run, false) {
            Action::Regroup => unreachable!("no launcher asks for it"),
            Action::Train
                if run.open.is_some() && run.data_position().1 > run.data_position().0 =>
            {
                control.end_epoch(&mut run);
                actions += ".";
            }
            Action::Train => {
                run.begin_epoch_if_due();
                run.count_step();
                if run.validation_choice.is_some() {
                    run.validation_choice = Some(run.step() == 3);
                    run.wants_checkpoint |= run.step() == 1;
                }
                control.end_step(&mut run, Duration::ZERO).unwrap();
                control.agree_on_stopping(&mut run, true).unwrap();
                actions += &run.step().to_string();
            }
            Action::Validate => {
                control.begin_validation(&mut run, 1);
                let metrics = vec![("score".into(), scores[run.step() as usize])];
                control.score(&mut run, &steps, metrics).unwrap();
                control.end_validation(&mut run).unwrap();
                actions += "v";
            }
            Action::Save => {
                let manifest = control.begin_save(&mut run, &steps).unwrap();
                let checkpoint = Checkpoint::new(manifest, Named::<HostTensor>::new());
                control.end_save(checkpoint, Vec::new()).unwrap();
                actions += "s";
            }
            Action::Leave => {
                control.wait_for_writer().unwrap();
                return (actions, control.leave(&run));
            }
        }
    }
}

fn validating() -> RunOptions {
    RunOptions { validates: true, ..RunOptions::default() }
}

#[test]
fn a_run_without_a_folder_never_saves() {
    assert_eq!(drive(None, validating(), [0.0; 7]).0, "12v34v56v");
}

#[test]
fn a_step_is_saved_before_its_validation_and_again_if_that_is_the_best_or_the_last() {
    let folder = tempfile::tempdir().unwrap();
    let options = RunOptions { goal: Some(Goal::maximize("score")), ..validating() };
    let scores = [0.0, 0.0, 5.0, 0.0, 3.0, 0.0, 4.0];
    assert_eq!(drive(Some(folder.path()), options.clone(), scores).0, "12svs34sv56svs");
    assert_eq!(drive(Some(folder.path()), options, scores).0, "");
}

#[test]
fn an_interrupted_run_leaves_its_validation_to_the_next_start() {
    let folder = tempfile::tempdir().unwrap();
    let options = RunOptions { time_limit: Some(Duration::ZERO), ..validating() };
    for expected in ["1s", "2s", "v3s", "4s", "v5s", "6s"] {
        let (actions, outcome) = drive(Some(folder.path()), options.clone(), [0.0; 7]);
        assert_eq!(actions, expected);
        assert!(matches!(outcome, Err(Error::Interrupted(_))));
    }
    assert!(
        matches!(drive(Some(folder.path()), options, [0.0; 7]), (last, Ok(())) if last == "vs")
    );
}

#[test]
fn an_open_epoch_is_saved_and_validated_when_the_loop_ends_it() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(drive_open(Some(folder.path()), validating()).0, "1.sv23.sv456.svs");
    assert_eq!(drive_open(Some(folder.path()), validating()).0, "");
}

#[test]
fn open_epochs_keep_their_position_over_interruptions() {
    let folder = tempfile::tempdir().unwrap();
    let options = RunOptions { time_limit: Some(Duration::ZERO), ..validating() };
    for expected in ["1s", ".sv2s", "3s", ".sv4s", "5s", "6s", ".svs"] {
        assert_eq!(drive_open(Some(folder.path()), options.clone()).0, expected);
    }
}

#[test]
fn a_validation_that_may_swap_the_weights_follows_a_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let options =
        RunOptions { checkpoint_every: Some(5), saves_before_validation: true, ..validating() };
    assert_eq!(drive(Some(folder.path()), options, [0.0; 7]).0, "12sv34sv5s6svs");
}

#[test]
fn a_loop_may_choose_its_validations_and_ask_for_checkpoints() {
    let folder = tempfile::tempdir().unwrap();
    let options = RunOptions { saves_before_validation: true, ..validating() };
    let mut run = RunProgress::new(0, 6, 6);
    run.validation_choice = Some(false);
    assert_eq!(drive_run(run, Some(folder.path()), options, [0.0; 7]).0, "1s23sv456s");
}

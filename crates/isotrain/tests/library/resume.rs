//! Runs that are stopped and resumed, and steps that must leave no trace.
//!
//! A time limit of zero stops a run after every step.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use isotrain::checkpoint::Checkpoint;
use isotrain::data::{Dataset, Loader, LoaderOptions, TensorDataset};
use isotrain::hooks::{EarlyStopping, Ema, Scheduler};
use isotrain::metrics::{Confusion, Goal, PrecisionRecall, TopK};
use isotrain::tch::nn::{self, ModuleT};
use isotrain::tch::{self, Device, Kind, Tensor};
use isotrain::*;
use isotrain_testkit::{launcher, repository};

type Batch = (Tensor, Tensor);

/// Whole numbers over 16, which are the same on every processor.
fn points(count: i64) -> Result<TensorDataset> {
    let x = Tensor::arange(count * 3, (Kind::Int64, Device::Cpu))
        .square()
        .remainder(31)
        .view([count, 3]);
    TensorDataset::new(&(x.to_kind(Kind::Float) / 16.0), &x.select(1, 0).remainder(2))
}

fn loader(count: i64) -> Result<Loader<Batch>> {
    Ok(Loader::new(points(count)?, LoaderOptions::training(12, 0))?)
}

fn classifier(
    group: &ProcessGroup,
    options: ParallelOptions,
) -> Result<DataParallel<Classifier<nn::SequentialT>>> {
    let vs = nn::VarStore::new(Device::Cpu);
    let module = nn::seq_t()
        .add(nn::batch_norm1d(vs.root() / "norm", 3, Default::default()))
        .add_fn_t(|x, train| x.dropout(0.2, train))
        .add(nn::linear(vs.root() / "out", 3, 2, Default::default()));
    for (name, variable) in vs.variables().iter().filter(|(_, variable)| variable.requires_grad()) {
        let values =
            Tensor::arange(variable.numel() as i64, (Kind::Float, Device::Cpu)) + name.len() as i64;
        variable.detach().copy_(&(values.view_as(variable) / 16.0));
    }
    DataParallel::new(Classifier::new(module), &vs, group, options.seed(1))
}

fn in_folder(nproc: usize, work: fn(&ProcessGroup, &Path) -> Result<()>) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    // `max_restarts` gives a single rank a process of its own too, and so its own generator.
    let launcher = launcher(nproc).max_restarts(usize::from(nproc == 1)).env("OUT", folder.path());
    launch_with(&launcher, |group| work(&group, &PathBuf::from(std::env::var_os("OUT").unwrap())))
        .unwrap();
    folder
}

/// Starts the run anew until it finishes, and says how many starts that took.
fn step_by_step<M: Model<Batch = Batch>>(
    mut runner: impl FnMut() -> Result<Runner<M>>,
) -> Result<(Finished<M>, usize)> {
    for starts in 1..100 {
        match runner()?.time_limit(Duration::ZERO).run() {
            Err(Error::Interrupted(_)) => {}
            outcome => return outcome.map(|finished| (finished, starts)),
        }
    }
    panic!("the run makes no progress");
}

fn gan(group: &ProcessGroup) -> Result<Runner<impl Model<Batch = Batch> + use<>>> {
    tch::manual_seed(0);
    let vs = nn::VarStore::new(Device::Cpu);
    let maker = nn::seq_t()
        .add(nn::linear(vs.root() / "maker", 3, 3, Default::default()))
        .add(nn::batch_norm1d(vs.root() / "maker" / "norm", 3, Default::default()));
    let critic = nn::linear(vs.root() / "critic", 3, 1, Default::default());
    let model = StepFn::new(move |(real, _): &Batch, info: &StepInfo| {
        let judge = |x: &Tensor, sign: f64| {
            (x.apply(&critic).to_kind(Kind::Float) * sign).softplus().sum(None)
        };
        let fake = maker.forward_t(&real.randn_like(), true);
        let loss = if info.phase == "critic" {
            judge(real, -1.0) + judge(&fake, 1.0)
        } else {
            judge(&fake, -1.0)
        };
        // Large enough that the first loss scale overflows.
        Ok(StepOutput::sum(loss * 16, info.samples as f64))
    });
    let net =
        DataParallel::new(model, &vs, group, ParallelOptions::new(4).precision(Precision::Fp16))?;
    let update = |name| Update::new(Phase::new(name).training(&[name]), Adam::new(0.01));
    Ok(Runner::new(net, update("critic"), loader(40)?, Length::Epochs(4))
        .then_update(update("maker").clip_norm(0.1))
        .hook(
            Scheduler::lr(Schedule::by_step(Curve::Exponential { gamma: 0.9 })).for_phase("maker"),
        )
        .hook(Ema::new(0.5))
        .progress(false))
}

#[test]
fn a_gan_in_fp16_has_the_same_bits_on_any_ranks_and_after_any_stop() {
    let folders = [1, 3].map(|nproc| {
        in_folder(nproc, |group, out| {
            gan(group)?.work_dir(out.join("unbroken")).run()?;
            assert_eq!(step_by_step(|| Ok(gan(group)?.work_dir(out.join("broken"))))?.1, 12);
            Ok(())
        })
    });
    for file in [WEIGHTS_FILE, EMA_WEIGHTS_FILE] {
        let runs = folders
            .iter()
            .flat_map(|folder| ["unbroken", "broken"].map(|run| folder.path().join(run)));
        let bytes: Vec<_> = runs.map(|run| fs::read(run.join(file)).unwrap()).collect();
        assert!(bytes.iter().all(|other| *other == bytes[0]), "{file}");
    }
    let log = fs::read_to_string(folders[1].path().join("broken").join(LOG_FILE)).unwrap();
    let lines: Vec<serde_json::Value> =
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.len() == 4 && lines[0]["skipped"].as_u64() > Some(0),
        "the first scale overflows: {log}"
    );
    assert_eq!(
        (&lines[3]["lr"], &lines[3]["maker.lr"]),
        (&0.01.into(), &(0.01 * 0.9_f64.powf(11.0)).into())
    );
    assert!(lines[3]["critic.loss"].is_f64() && lines[3]["maker.grad_norm"].is_f64());
}

/// Reads the optimizer's state, or else changes the rate on one rank.
struct Meddling(bool);

impl Hook for Meddling {
    fn after_train_step(&mut self, run: &mut RunState) -> Result<()> {
        if self.0 {
            return run.optimizer().state().map(drop);
        }
        let lr = 0.5 + run.group().rank() as f64;
        run.optimizer_mut().set_lr(lr);
        Ok(())
    }
}

#[test]
fn split_optimizers_give_a_gan_the_same_checkpoint_and_nothing_depends_on_the_ranks_in_silence() {
    let folder = in_folder(3, |group, out| {
        let split = || gan(group).map(|runner| runner.split_optimizer(true));
        gan(group)?.work_dir(out.join("whole")).run()?;
        step_by_step(|| Ok(split()?.work_dir(out.join("split"))))?;
        for (reads, named) in [(true, "split over the ranks"), (false, "`lr` is 0.5 on rank 0")] {
            let refusal = split()?.hook(Meddling(reads)).run().err().unwrap().to_string();
            assert!(refusal.contains(named), "{refusal}");
        }
        Ok(())
    });
    for file in ["weights", "optimizer-0", "optimizer-1"] {
        let file = format!("checkpoints/step-00000012/{file}.safetensors");
        let [whole, split] = ["whole", "split"].map(|run| folder.path().join(run).join(&file));
        assert!(fs::read(whole).unwrap() == fs::read(split).unwrap(), "{file}");
    }
}

/// Gives the scores in turn, and keeps its place in the checkpoint.
struct Script(&'static [f64], Arc<AtomicUsize>);

impl Hook for Script {
    fn on_save(&mut self, _: &mut RunState, checkpoint: &mut Checkpoint) -> Result<()> {
        checkpoint.put("place", &self.1.load(Ordering::Relaxed))
    }

    fn on_load(&mut self, _: &mut RunState, checkpoint: &Checkpoint) -> Result<()> {
        self.1.store(checkpoint.get("place")?.unwrap(), Ordering::Relaxed);
        Ok(())
    }
}

/// One step an epoch.
fn scripted(
    group: &ProcessGroup,
    out: &Path,
    scores: &'static [f64],
    epochs: u64,
) -> Result<Runner<Classifier<nn::SequentialT>>> {
    let script = Script(scores, Arc::default());
    let (scores, place) = (script.0, Arc::clone(&script.1));
    Ok(Runner::new(
        classifier(group, ParallelOptions::new(2))?,
        Sgd::new(0.1),
        loader(12)?,
        Length::Epochs(epochs),
    )
    .validate_on(loader(12)?)
    .metric(move |_: &Outputs| {
        Ok(vec![("score".into(), scores[place.fetch_add(1, Ordering::Relaxed)])])
    })
    .hook(script)
    .keep_best(Goal::maximize("score"))
    .keep_last(1)
    .metadata("mine".into())
    .work_dir(out)
    .progress(false))
}

#[test]
fn the_best_score_and_its_weights_survive_a_resume() {
    in_folder(2, |group, out| {
        let at_best = scripted(group, out, &[0.5, 0.9, 0.7, 0.8], 2)?.run()?.net;
        group.master_first(|| fs::remove_file(out.join(BEST_WEIGHTS_FILE)).ok())?;
        let best = scripted(group, out, &[0.5, 0.9, 0.7, 0.8], 4)?.run()?.best.unwrap();
        assert_eq!((best.step, best.score), (2, 0.9));
        assert_eq!(&files::load_tensors(&out.join(BEST_WEIGHTS_FILE))?, at_best.weights());

        let mut kept: Vec<_> = out
            .join(CHECKPOINTS_FOLDER)
            .read_dir()?
            .map(|entry| entry.unwrap().file_name())
            .collect();
        kept.sort();
        assert_eq!(kept, ["step-00000002", "step-00000004"]);
        let newest = Checkpoint::newest(out)?.unwrap();
        assert_eq!(
            (newest.metadata().as_str(), newest.validation().unwrap().get("score")),
            (Some("mine"), Some(0.8))
        );
        Ok(())
    });
}

#[test]
fn early_stopping_counts_across_resumes_and_is_final() {
    in_folder(2, |group, out| {
        let stopping = || EarlyStopping::new(Goal::maximize("score"), 2).with_min_delta(0.05);
        let runner = |epochs| {
            Ok(scripted(group, out, &[0.5, 0.4, 0.6, 0.64, 0.1, 1.0, 1.0], epochs)?
                .hook(stopping()))
        };
        assert_eq!(step_by_step(|| runner(7))?.0.net.step(), 5);
        assert_eq!(runner(70)?.run()?.net.step(), 5);
        Ok(())
    });
}

#[test]
fn a_resume_loads_no_sample_that_it_skips() {
    in_folder(1, |group, out| {
        let loaded = Arc::new(AtomicUsize::new(0));
        for steps in [5, 7] {
            let counter = Arc::clone(&loaded);
            let counting = points(120)?.map(move |batch| {
                counter.fetch_add(batch.1.numel(), Ordering::Relaxed);
                Ok(batch)
            });
            let train = Loader::new(counting, LoaderOptions::training(12, 0))?;
            Runner::new(
                classifier(group, ParallelOptions::new(2))?,
                Sgd::new(0.1),
                train,
                Length::Steps(steps),
            )
            .work_dir(out)
            .run()?;
        }
        assert_eq!(loaded.load(Ordering::Relaxed), 7 * 12);
        Ok(())
    });
}

fn copy_folder(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir_all(to)?;
    from.read_dir()?.try_for_each(|entry| {
        let entry = entry?;
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &target)
        } else {
            fs::copy(entry.path(), target).map(drop)
        }
    })
}

/// The fixture is this run after 5 of its 9 steps. It must never be written again.
#[test]
fn a_run_folder_of_format_1_resumes() {
    in_folder(2, |group, out| {
        let runner = |name: &str| -> Result<_> {
            let update = Update::from(Adam::adamw(0.01, 0.1)).clip_norm(1.0);
            Ok(Runner::new(
                classifier(group, ParallelOptions::new(2))?,
                update,
                loader(36)?,
                Length::Epochs(3),
            )
            .validate_on(loader(12)?)
            .hook(Scheduler::lr(Schedule::by_step(Curve::Cosine { end: 0.0 })))
            .hook(Ema::new(0.5))
            .hook(EarlyStopping::new(Goal::minimize("loss"), 5))
            .keep_best(Goal::minimize("loss"))
            .keep_last(1)
            .work_dir(out.join(name)))
        };
        let fixture = repository("crates/isotrain/tests/fixtures/run-v1");
        group.master_only(|| copy_folder(&fixture, &out.join("old"))).transpose()?;
        assert_eq!(Checkpoint::newest(&fixture)?.unwrap().step(), 5);
        let (resumed, unbroken) = (runner("old")?.run()?, runner("new")?.run()?);
        group.barrier()?;
        assert_eq!(resumed.best.unwrap().step, unbroken.best.unwrap().step);
        for file in [WEIGHTS_FILE, EMA_WEIGHTS_FILE, BEST_WEIGHTS_FILE] {
            let [old, new] =
                ["old", "new"].map(|name| files::load_tensors(&out.join(name).join(file)).unwrap());
            // The first steps were taken on another processor.
            assert!(
                new.iter().all(|(name, tensor)| tensor.allclose(&old[name], 0.0, 1e-5, false)),
                "{file}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_step_that_is_not_finite_names_its_shard_and_leaves_no_trace() {
    in_folder(2, |group, _| {
        let x = Tensor::randn([9, 3], (Kind::Float, Device::Cpu));
        let _ = x.get(7).fill_(f64::INFINITY);
        let batch = (x, Tensor::zeros([9], (Kind::Int64, Device::Cpu)));
        let untouched = classifier(group, ParallelOptions::new(3))?;

        let mut stopping = classifier(group, ParallelOptions::new(3))?;
        let message = stopping.train_step(&batch).unwrap_err().to_string();
        assert!(
            message.starts_with("step 1: the loss is NaN in shard 2, on samples [6, 7, 8]\n"),
            "{message}"
        );
        let mut skipping =
            classifier(group, ParallelOptions::new(3).on_non_finite(NonFinite::Skip))?;
        assert_eq!(skipping.train_step(&batch)?.skipped(), 1);
        Adam::adamw(0.1, 0.1).step(skipping.parameters())?;
        assert!([stopping, skipping].iter().all(|net| net.weights() == untouched.weights()));

        let vs = nn::VarStore::new(Device::Cpu);
        let w = vs.root().ones("w", &[]);
        let root = StepFn::new(|x: &Tensor, _: &StepInfo| {
            Ok(StepOutput::sum((&w - x).sqrt().sum(None), 1.0))
        });
        let error = DataParallel::new(root, &vs, group, ParallelOptions::new(2))?
            .train_step(&Tensor::from_slice(&[0.0_f32, 1.0]))
            .unwrap_err();
        assert!(
            error.to_string().starts_with(
                "step 1: the gradient of `w` is not finite in shard 1, on samples [1]"
            ),
            "{error}"
        );
        Ok(())
    });
}

#[test]
fn weights_that_overflow_are_never_saved() {
    in_folder(1, |group, out| {
        let sgd = Sgd::new(3e38).with_weight_decay(100.0);
        let runner = Runner::new(
            classifier(group, ParallelOptions::new(1))?,
            sgd,
            loader(12)?,
            Length::Steps(1),
        );
        assert!(
            runner
                .work_dir(out)
                .run()
                .err()
                .unwrap()
                .to_string()
                .contains("is not finite after step 1")
        );
        assert!(Checkpoint::newest(out)?.is_none() && !out.join(WEIGHTS_FILE).exists());
        Ok(())
    });
}

#[test]
fn validation_gathers_each_sample_once_in_order_and_metrics_are_exact() {
    for nproc in [1, 2, 4] {
        in_folder(nproc, |group, _| {
            let logits =
                Tensor::from_slice2(&[[3.0_f32, 2.0, 1.0], [1.0, 3.0, 2.0], [2.0, 2.0, 2.0]])
                    .repeat([7, 1]);
            let labels = Tensor::from_slice(&[0_i64, 2, 2]).repeat([7]);
            let vs = nn::VarStore::new(Device::Cpu);
            let mut net = DataParallel::new(
                Classifier::new(nn::func(Tensor::copy)),
                &vs,
                group,
                ParallelOptions::new(4),
            )?;
            for count in [21, 3] {
                let dataset =
                    TensorDataset::new(&logits.narrow(0, 0, count), &labels.narrow(0, 0, count))?;
                let (summary, outputs) =
                    net.evaluate(&Loader::new(dataset, LoaderOptions::validation(10))?)?;
                assert_eq!(
                    (summary.samples(), summary.get("accuracy")),
                    (count as usize, Some(1.0 / 3.0))
                );
                if group.is_master() {
                    use isotrain::metrics::Metric;
                    assert_eq!(outputs.concat("logits")?, logits.narrow(0, 0, count));
                    let each = count as u32 / 3;
                    assert_eq!(
                        Confusion::of(&outputs)?.0,
                        [[each, 0, 0], [0, 0, 0], [each, each, 0]]
                    );
                    assert_eq!(TopK(2).compute(&outputs)?, [("top2".into(), 2.0 / 3.0)]);
                    assert_eq!(
                        PrecisionRecall.compute(&outputs)?,
                        [("precision".into(), 0.25), ("recall".into(), 0.5)]
                    );
                }
            }
            Ok(())
        });
    }
}

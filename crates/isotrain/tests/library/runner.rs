//! The runner, its hooks and its files, and the optimizer's state.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use isotrain::data::{Loader, LoaderOptions, TensorDataset};
use isotrain::tch::nn::{self, SequentialT, VarStore};
use isotrain::tch::{self, Device, Kind, Tensor};
use isotrain::*;
use isotrain_testkit::launcher;

type Net = DataParallel<Classifier<SequentialT>>;

fn network(vs: &VarStore) -> SequentialT {
    nn::seq_t()
        .add(nn::linear(vs.root() / "hidden", 5, 16, Default::default()))
        .add_fn_t(|x, train| x.relu().dropout(0.3, train))
        .add(nn::linear(vs.root() / "out", 16, 2, Default::default()))
}

fn net(group: &ProcessGroup, shards: usize, seed: u64) -> Result<Net> {
    tch::manual_seed(0);
    let vs = VarStore::new(Device::Cpu);
    DataParallel::new(
        Classifier::new(network(&vs)),
        &vs,
        group,
        ParallelOptions::new(shards).seed(seed),
    )
}

fn points(count: i64) -> (Tensor, Tensor) {
    let x = Tensor::arange(count * 5, (Kind::Float, Device::Cpu)).square().sin().view([count, 5]);
    let labels = x.select(1, 0).gt(0.0).to_kind(Kind::Int64);
    (x, labels)
}

fn loader(count: i64, options: LoaderOptions) -> Result<Loader<(Tensor, Tensor)>> {
    let (x, labels) = points(count);
    Ok(Loader::new(TensorDataset::new(&x, &labels)?, options)?)
}

/// Two steps an epoch, and 21 validation samples in one batch.
fn runner(net: Net, length: Length) -> Result<Runner<Classifier<SequentialT>>> {
    let (train, val) =
        (loader(64, LoaderOptions::training(30, 0))?, loader(21, LoaderOptions::validation(30))?);
    Ok(Runner::new(net, Sgd::new(0.1).with_momentum(0.9), train, length)
        .validate_on(val)
        .progress(false))
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap()
}

#[test]
fn a_model_with_dropout_has_the_same_bytes_on_any_rank_count() {
    let train = |nproc: usize, shards: usize, seed: u64| {
        let folder = tempfile::tempdir().unwrap();
        // A single rank runs in this process, whose other tests leave the generator to their ranks.
        let here = (shards, seed, folder.path().to_owned());
        let launcher = launcher(nproc)
            .env("SHARDS", shards.to_string())
            .env("SEED", seed.to_string())
            .env("OUT", folder.path());
        launch_with(&launcher, |group| {
            let (shards, seed, out) = match group.world_size() {
                1 => here,
                _ => (
                    variable("SHARDS").parse().unwrap(),
                    variable("SEED").parse().unwrap(),
                    variable("OUT").into(),
                ),
            };
            runner(net(&group, shards, seed)?, Length::Epochs(5))?.work_dir(out).run().map(drop)
        })
        .unwrap();
        std::fs::read(folder.path().join(WEIGHTS_FILE)).unwrap()
    };
    let (four, seven) = (train(1, 4, 0), train(1, 7, 0));
    assert!([2, 3, 4].into_iter().all(|nproc| train(nproc, 4, 0) == four));
    assert!([2, 5].into_iter().all(|nproc| train(nproc, 7, 0) == seven));
    assert!(four != seven);
    assert!(train(2, 4, 1 << 32) != four, "only the dropout's seed differs, in its high bits");
}

struct Recorder(&'static str, u8, Rc<RefCell<Vec<String>>>);

macro_rules! record {
    ($($point:ident),*) => {$(
        fn $point(&mut self, run: &mut RunState) -> Result<()> {
            self.2.borrow_mut().push(format!("{}{} {} {}", self.0, stringify!($point), run.epoch(), run.step()));
            Ok(())
        }
    )*};
}

impl Hook for Recorder {
    fn priority(&self) -> u8 {
        self.1
    }

    record!(before_run, before_train_epoch, before_train_step, after_train_step, after_train_epoch);
    record!(before_val_epoch, before_val_step, after_val_step, after_val_epoch, after_run);
}

#[test]
fn hooks_run_at_every_point_by_priority() {
    let work = |group: ProcessGroup| -> Result<()> {
        let calls = Rc::new(RefCell::new(Vec::new()));
        let hook = |name, priority| Recorder(name, priority, Rc::clone(&calls));
        runner(net(&group, 2, 0)?, Length::Steps(3))?
            .hook(hook("late ", 60))
            .hook(hook("", 10))
            .hook(hook("tie ", 60))
            .run()?;
        let calls = calls.take();
        assert_eq!(calls[..3], ["before_run 0 0", "late before_run 0 0", "tie before_run 0 0"]);
        let expected = "before_run 0 0, \
            before_train_epoch 1 0, before_train_step 1 0, after_train_step 1 1, \
            before_train_step 1 1, after_train_step 1 2, after_train_epoch 1 2, \
            before_val_epoch 1 2, before_val_step 1 2, after_val_step 1 2, after_val_epoch 1 2, \
            before_train_epoch 2 2, before_train_step 2 2, after_train_step 2 3, after_train_epoch 2 3, \
            before_val_epoch 2 3, before_val_step 2 3, after_val_step 2 3, after_val_epoch 2 3, \
            after_run 2 3";
        assert_eq!(calls.into_iter().step_by(3).collect::<Vec<_>>().join(", "), expected);
        Ok(())
    };
    launch_with(&launcher(2), work).unwrap();
}

struct StopOnRank1;

impl Hook for StopOnRank1 {
    fn after_train_step(&mut self, run: &mut RunState) -> Result<()> {
        run.optimizer_mut().set_lr(1e-6);
        if run.step() == 5 && run.group().rank() == 1 {
            run.stop();
        }
        Ok(())
    }
}

#[test]
fn one_rank_can_stop_the_run_and_its_files_describe_it() {
    let work = |group: ProcessGroup| -> Result<()> {
        let out = PathBuf::from(variable("OUT"));
        let runner = runner(net(&group, 4, 0)?, Length::Epochs(100))?;
        let Finished { net, validation, .. } =
            runner.hook(StopOnRank1).work_dir(&out).log_every(3).run()?;
        assert_eq!(net.step(), 5);

        let mut vs = VarStore::new(Device::Cpu);
        let loaded = network(&vs);
        vs.load(out.join(WEIGHTS_FILE))?;
        let (x, labels) = points(21);
        let correct = x.apply_t(&loaded, false).argmax(1, false).eq_tensor(&labels).sum(None);
        assert_eq!(validation.unwrap().get("accuracy"), Some(correct.double_value(&[]) / 21.0));
        Ok(())
    };
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("new/run");
    launch_with(&launcher(2).env("OUT", &out), work).unwrap();

    let log = std::fs::read_to_string(out.join(LOG_FILE)).unwrap();
    let lines: Vec<serde_json::Value> =
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let places: Vec<_> = lines
        .iter()
        .map(|line| {
            format!("{} {} {}", line["mode"].as_str().unwrap(), line["epoch"], line["step"])
        })
        .collect();
    assert_eq!(
        places,
        ["train 1 2", "val 1 2", "train 2 3", "train 2 4", "val 2 4", "train 3 5", "val 3 5"]
    );
    assert_eq!((lines[0]["lr"].as_f64(), lines[1]["count"].as_u64()), (Some(1e-6), Some(21)));

    launch_with(&launcher(2).env("OUT", &out), work).unwrap();
    assert_eq!(
        std::fs::read_to_string(out.join(LOG_FILE)).unwrap(),
        log,
        "a stopped run stays stopped"
    );
}

struct StopInSave;

impl Hook for StopInSave {
    fn on_save(&mut self, run: &mut RunState, _: &mut checkpoint::Checkpoint) -> Result<()> {
        if run.group().is_master() {
            run.stop();
        }
        Ok(())
    }
}

#[test]
fn one_rank_can_stop_the_run_during_a_save() {
    let folder = tempfile::tempdir().unwrap();
    launch_with(&launcher(2).env("OUT", folder.path()), |group| {
        let runner = runner(net(&group, 4, 0)?, Length::Epochs(100))?.hook(StopInSave);
        let finished = runner.checkpoint_every(3).work_dir(variable("OUT")).run()?;
        assert_eq!(finished.net.step(), 3);
        isotrain::Result::Ok(())
    })
    .unwrap();
}

struct Recent(Vec<Summary>);

impl Hook for Recent {
    fn after_train_step(&mut self, run: &mut RunState) -> Result<()> {
        self.0.push(run.step_summary().clone());
        let last = &self.0[self.0.len().saturating_sub(2)..];
        let weighted = last.iter().map(|step| step.loss() * step.samples() as f64).sum::<f64>();
        let expected = weighted / last.iter().map(Summary::samples).sum::<usize>() as f64;
        assert!((run.log_buffer().mean(2).loss() - expected).abs() < 1e-12);
        let timestamps = run.group().host().all_gather(&[run.timestamp() as i64])?;
        assert!(
            timestamps[0] > 0
                && timestamps[0] == timestamps[1]
                && run.model_name().contains("Classifier")
        );
        Ok(())
    }
}

#[test]
fn the_log_buffer_weights_by_count_and_a_second_runner_trains_on() {
    let work = |group: ProcessGroup| -> Result<()> {
        let uneven = loader(37, LoaderOptions::validation(30))?;
        let runner_one = Runner::new(net(&group, 2, 0)?, Sgd::new(0.1), uneven, Length::Epochs(3));
        let net = runner_one.hook(Recent(Vec::new())).run()?.net;
        let before = net.weights()["out.bias"].copy();
        let second = runner(net, Length::Epochs(1))?.run()?;
        assert!(second.validation.is_some() && second.net.weights()["out.bias"] != before);
        Ok(())
    };
    launch_with(&launcher(2), work).unwrap();
}

#[test]
fn ranks_with_different_data_fail_at_the_start() {
    let work = |group: ProcessGroup| -> Result<()> {
        let (x, labels) = points(64);
        let dataset = TensorDataset::new(&(x + group.rank() as i64), &labels)?;
        let train = Loader::new(dataset, LoaderOptions::training(8, 0))?;
        Runner::new(net(&group, 2, 0)?, Sgd::new(0.1), train, Length::Steps(1)).run().map(drop)
    };
    let message = launch_with(&launcher(2), work).unwrap_err().to_string();
    assert!(message.contains("the ranks' runs differ: `training data` is 64 samples"), "{message}");
}

#[test]
fn a_work_dir_or_a_metric_on_rank_0_alone_fails_at_the_start() {
    let work = |group: ProcessGroup| -> Result<()> {
        let mut runner = runner(net(&group, 2, 0)?, Length::Epochs(1))?;
        if group.is_master() {
            runner = match variable("GIVEN").as_str() {
                "work_dir" => runner.work_dir(variable("OUT")),
                _ => runner.metric(metrics::TopK(1)),
            };
        }
        runner.run().map(drop)
    };
    for given in ["work_dir", "metrics"] {
        let folder = tempfile::tempdir().unwrap();
        let launcher = launcher(2).env("GIVEN", given).env("OUT", folder.path());
        let message = launch_with(&launcher, work).unwrap_err().to_string();
        let expected = format!("`{given}` is given on rank 0, but missing on rank 1");
        assert!(message.contains(&expected), "{message}");
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn saved_optimizer_state_continues_to_the_same_bits() {
    let work = |group: ProcessGroup| -> Result<()> {
        let file = Path::new(&variable("OUT")).join(format!("{}.safetensors", group.rank()));
        let new_sgd =
            || Sgd::new(0.1).with_momentum(0.9).with_nesterov(true).with_weight_decay(0.01);
        let train = |swap_at: Option<u64>| -> Result<Net> {
            let (mut net, mut sgd) = (net(&group, 3, 0)?, new_sgd());
            while net.step() < 6 {
                if swap_at == Some(net.step()) {
                    files::save_tensors(&file, &sgd.state()?)?;
                    sgd = new_sgd();
                    sgd.load_state(
                        net.parameters(),
                        &Tensor::read_safetensors(&file)?.into_iter().collect(),
                    )?;
                }
                net.train_step(&points(30))?;
                sgd.step(net.parameters())?;
            }
            Ok(net)
        };
        let unbroken = train(None)?;
        assert_eq!(unbroken.weights(), train(Some(3))?.weights());

        let misfit =
            [("out.bias.momentum_buffer".to_owned(), Tensor::from_slice(&[0.0_f32]))].into();
        let error = new_sgd().load_state(unbroken.parameters(), &misfit).unwrap_err();
        assert_eq!(
            error.to_string(),
            "`out.bias.momentum_buffer` in the optimizer's state has shape [1], not [2]"
        );
        Ok(())
    };
    let folder = tempfile::tempdir().unwrap();
    launch_with(&launcher(2).env("OUT", folder.path()), work).unwrap();
}

//! Layers that talk across shards, against one PyTorch process on the whole batch.

use std::ffi::OsStr;
use std::time::Duration;

use isotrain::cross_shard::*;
use isotrain::data::{Loader, LoaderOptions, TensorDataset};
use isotrain::tch::nn::{self, ModuleT};
use isotrain::tch::{self, Device, Kind, Tensor};
use isotrain::*;
use isotrain_testkit::{launcher, oracle, repository};

fn across(group: &ProcessGroup) -> Result<CrossShard> {
    ParallelOptions::new(group.world_size()).cross_shard(group)
}

fn as_pytorchs() -> nn::BatchNormConfig {
    nn::BatchNormConfig { ws_init: nn::Init::Const(1.0), ..Default::default() }
}

#[track_caller]
fn assert_close(ours: &Tensor, theirs: &Tensor, what: &str) {
    assert!(
        ours.size() == theirs.size() && ours.allclose(theirs, 1e-7, 1e-7, false),
        "{what}: {ours} and {theirs}"
    );
}

#[test]
fn outputs_and_two_derivatives_equal_one_process() {
    const ROWS: [&str; 5] = ["2,2", "3,1", "3,0,3", "0,6,1,3", "2,2,2,2"];
    let work = |group: ProcessGroup| -> Result<()> {
        let (rank, rows) = (group.rank(), std::env::var("ROWS").unwrap());
        let theirs = files::load_tensors(
            format!("{}/{rows}.safetensors", std::env::var("OUT").unwrap()).as_ref(),
        )?;
        let counts: Vec<i64> = rows.split(',').map(|count| count.parse().unwrap()).collect();
        let own = |name: &str| theirs[name].narrow(0, counts[..rank].iter().sum(), counts[rank]);
        let (across, mut vs) = (across(&group)?, nn::VarStore::new(Device::Cpu));
        let norm = SyncBatchNorm::new(vs.root(), 4, as_pytorchs(), &across);
        let stddev =
            MinibatchStdDev::new("stddev", 2).with_channel_groups(2).sync_std(&across, Some(4));
        vs.double();
        let variables = vs.variables();
        for layer in ["gather", "stddev", "norm"] {
            let x = own("x").copy().set_requires_grad(true);
            let output = match layer {
                "gather" => across.all_gather(layer, &x)?.all,
                "stddev" => stddev.try_forward(&x)?,
                _ => norm.try_forward(&x, true)?,
            };
            assert_close(&output, &theirs[&format!("{layer}.output.{rank}")], layer);
            let weight = rank as f64 + 1.0;
            let loss = (output * (weight + 1.0)).sin().sum(None) * weight;
            if layer == "norm" {
                let mut grad =
                    Tensor::run_backward(&[&loss], &[&variables["weight"]], true, false).remove(0);
                group.all_reduce(&mut grad, ReduceOp::Sum)?;
                assert_close(&grad, &theirs["weight_grad"], "the weight's gradient");
            }
            let grad = Tensor::run_backward(&[loss], &[&x], true, true).remove(0);
            assert_close(&grad, &own(&format!("{layer}.grad")), layer);
            (grad.square().sum(None) * weight).backward();
            assert_close(&x.grad(), &own(&format!("{layer}.second")), layer);
        }
        ["running_mean", "running_var"]
            .iter()
            .for_each(|name| assert_close(&variables[*name], &theirs[*name], name));
        assert_close(&norm.forward_t(&own("x"), false), &own("evaluated"), "evaluation");
        Ok(())
    };
    if Launcher::started_this_process() {
        return launch(1, work).unwrap();
    }
    let out = tempfile::tempdir().unwrap();
    let folder = out.path();
    let rows = ROWS.iter().map(|rows| rows as &dyn AsRef<OsStr>);
    oracle(
        "cross_shard.py",
        &Vec::from_iter([&folder as &dyn AsRef<OsStr>].into_iter().chain(rows)),
    );
    for rows in ROWS {
        launch_with(&launcher(rows.split(',').count()).env("ROWS", rows).env("OUT", folder), work)
            .unwrap();
    }
}

#[test]
fn the_plain_deviation_has_the_expected_values() {
    for line in std::fs::read_to_string(repository("tests/expected/minibatch-stddev.jsonl"))
        .unwrap()
        .lines()
    {
        let case: serde_json::Value = serde_json::from_str(line).unwrap();
        let number = |key: &str| case[key].as_u64().unwrap() as usize;
        let shape: Vec<i64> = serde_json::from_value(case["shape"].clone()).unwrap();
        let tensor = |key: &str| {
            Tensor::from_slice(&serde_json::from_value::<Vec<f64>>(case[key].clone()).unwrap())
                .view(&shape[..])
        };
        let layer = MinibatchStdDev::new("stddev", number("group_size"))
            .with_channel_groups(number("channel_groups"))
            .with_eps(case["eps"].as_f64().unwrap());
        let x = tensor("input").set_requires_grad(true);
        let [kept, added] =
            <[_; 2]>::try_from(layer.try_forward(&x).unwrap().tensor_split_indices([shape[1]], 1))
                .unwrap();
        let expected: Vec<Vec<f64>> =
            serde_json::from_value(case["added_channels"].clone()).unwrap();
        assert_close(&kept, &x, "the input");
        assert_close(
            &added,
            &Tensor::from_slice2(&expected).view([shape[0], -1, 1, 1]).expand_as(&added),
            line,
        );
        added.sum(None).backward();
        assert_close(&x.grad(), &tensor("input_grad_of_added_sum"), line);
    }
    let problem =
        |layer: MinibatchStdDev| layer.try_forward(&ones(&[6, 4, 1, 1])).unwrap_err().to_string();
    assert_eq!(problem(MinibatchStdDev::new("d", 4)), "`d` cannot cut 6 samples into groups of 4");
    assert!(
        problem(MinibatchStdDev::new("d", 2).with_channel_groups(3))
            .contains("4 channels into 3 slices")
    );
}

fn ones(shape: &[i64]) -> Tensor {
    Tensor::ones(shape, (Kind::Float, Device::Cpu)).set_requires_grad(true)
}

#[test]
fn what_is_wrong_on_one_rank_fails_on_all() {
    let work = |group: ProcessGroup| -> Result<()> {
        let (across, rank) = (across(&group)?, group.rank() as i64);
        let layer = MinibatchStdDev::new("d", 2).sync_std(&across, None);
        let error = layer.try_forward(&ones(&[2 + rank, 1, 1, 1])).unwrap_err().to_string();
        assert_eq!(error, "`d` cannot cut 3 samples in the window of rank 1 into groups of 2");
        let error = across.all_gather("g", &ones(&[1, 2 + rank])).unwrap_err().to_string();
        assert_eq!(error, "`g` cannot join the rows of [1, 2] on rank 0 and [1, 3] on rank 1");
        let error = ParallelOptions::new(4).foreign_collectives(&group).unwrap_err().to_string();
        assert!(error.ends_with("--nproc 4"), "{error}");
        Ok(())
    };
    launch_with(&launcher(2), work).unwrap();
}

#[test]
fn a_rank_that_skips_a_layer_or_its_backward_pass_gets_it_named() {
    let work = |group: ProcessGroup| -> Result<()> {
        let mut options = ParallelOptions::new(2);
        let (across, vs) = (options.cross_shard(&group)?, nn::VarStore::new(Device::Cpu));
        let (weight, skips) = (vs.root().ones("weight", &[1]), std::env::var("SKIPS").unwrap());
        let step = move |x: &Tensor, info: &StepInfo| {
            let own = x * &weight;
            let joined = (info.shard == 0 || skips == "backward")
                .then(|| across.all_gather("negatives", &own));
            let used =
                joined.transpose()?.filter(|_| info.shard == 0).map_or(own, |joined| joined.all);
            Ok(StepOutput::mean(used.mean(None), 1.0))
        };
        DataParallel::new(StepFn::new(step), &vs, &group, options)?
            .train_step(&ones(&[4]))
            .map(drop)
    };
    for (skips, expected) in [
        ("forward", "rank 0 called the layer"),
        ("backward", "rank 0 called the backward pass of the layer"),
    ] {
        let error = launch_with(&launcher(2).env("SKIPS", skips), work).unwrap_err().to_string();
        assert!(error.contains(&format!("{expected} `negatives`")), "{error}");
    }
}

#[test]
fn training_with_uneven_and_empty_shards_equals_plain_batch_norm_on_the_whole_batch() {
    let trained = |group: &ProcessGroup, synchronised: bool| -> Result<NamedTensors> {
        tch::manual_seed(0);
        let (mut vs, mut options) =
            (nn::VarStore::new(Device::Cpu), ParallelOptions::new(group.world_size()));
        let first = nn::seq_t().add(nn::linear(vs.root() / "a", 3, 4, Default::default()));
        let normed = match synchronised {
            true => first.add(SyncBatchNorm::new(
                vs.root() / "n",
                4,
                as_pytorchs(),
                &options.cross_shard(group)?,
            )),
            false => first.add(nn::batch_norm1d(vs.root() / "n", 4, as_pytorchs())),
        };
        let net =
            normed.add_fn(Tensor::tanh).add(nn::linear(vs.root() / "b", 4, 1, Default::default()));
        vs.double();
        let x = Tensor::randn([12, 3], (Kind::Double, Device::Cpu));
        // Steps of 5, 5 and 2 samples.
        let loader = || {
            Loader::new(
                TensorDataset::new(&x, &x.narrow(1, 0, 1))?,
                LoaderOptions::training(5, 0).drop_last(false),
            )
            .map_err(Error::from)
        };
        let model = Supervised::new(net, |output, target| (output - target).square().mean(None));
        let net = DataParallel::new(model, &vs, group, options)?;
        let finished = Runner::new(net, Sgd::new(0.1), loader()?, Length::Epochs(2))
            .validate_on(loader()?)
            .progress(false)
            .run()?;
        let mut net = finished.net;
        net.train_step(&(x.narrow(0, 0, 2), x.narrow(0, 0, 2).narrow(1, 0, 1)))?;
        Sgd::new(0.1).step(net.parameters())?;
        assert_eq!(finished.validation.unwrap().samples(), 12);
        Ok(vs.variables().into_iter().collect())
    };
    let work = |group: ProcessGroup| -> Result<()> {
        let (whole, spread) = (trained(&ProcessGroup::single(), false)?, trained(&group, true)?);
        whole.iter().for_each(|(name, tensor)| assert_close(&spread[name], tensor, name));
        Ok(())
    };
    launch_with(&launcher(4), work).unwrap();
}

/// Five shards that draw after a collective, and differentiate through it twice. Each keeps its own
/// buffers, of which one carries a value from step to step.
fn penalised(group: &ProcessGroup) -> Result<Runner<impl Model<Batch = (Tensor, Tensor)> + use<>>> {
    tch::manual_seed(0);
    let (vs, mut options) = (nn::VarStore::new(Device::Cpu), ParallelOptions::new(5));
    let across = options.cross_shard(group)?;
    let first = nn::linear(vs.root() / "a", 3, 4, Default::default());
    let norm = SyncBatchNorm::new(vs.root() / "n", 4, as_pytorchs(), &across);
    let carried = vs.root().zeros_no_train("carried", &[]);
    let step = move |(x, _): &(Tensor, Tensor), info: &StepInfo| {
        let x = x.detach().set_requires_grad(true);
        let _ = carried.shallow_clone().g_add_(&x.detach().sum(None));
        let hidden = norm.try_forward(&x.apply(&first), true)?.dropout(0.2, true).tanh();
        let Gathered { all, rows, .. } = across.all_gather("negatives", &hidden)?;
        assert_eq!((rows.len(), across.shard()), (across.shards(), info.shard));
        let loss = (hidden.matmul(&all.tr()) + carried.copy()).sin().sum(None);
        let slopes = Tensor::run_backward(&[&loss], &[&x], true, true).remove(0);
        Ok(StepOutput::sum(loss + slopes.square().sum(None), info.samples as f64))
    };
    let x = Tensor::randn([27, 3], (Kind::Float, Device::Cpu));
    let loader = LoaderOptions::training(12, 0).drop_last(false);
    let loader = Loader::new(TensorDataset::new(&x, &x)?, loader)?;
    let net = DataParallel::new(StepFn::new(step), &vs, group, options.broadcast_buffers(false))?;
    Ok(Runner::new(net, Sgd::new(0.01), loader, Length::Epochs(2)).progress(false))
}

#[test]
fn the_bits_are_the_same_on_any_ranks_and_after_any_stop() {
    let work = |group: ProcessGroup| -> Result<()> {
        let runner = penalised(&group)?.work_dir(std::env::var("OUT").unwrap());
        let stops = std::env::var("STOPS").unwrap() == "true";
        match if stops { runner.time_limit(Duration::ZERO).run() } else { runner.run() } {
            Ok(_) | Err(Error::Interrupted(_)) => Ok(()),
            Err(error) => Err(error),
        }
    };
    let bytes_after = |starts: &[(usize, bool)]| {
        let out = tempfile::tempdir().unwrap();
        for (ranks, stops) in starts {
            // `max_restarts` gives a single rank a process of its own too, and so its own generator.
            let launcher = launcher(*ranks)
                .max_restarts(usize::from(*ranks == 1))
                .env("OUT", out.path())
                .env("STOPS", stops.to_string());
            launch_with(&launcher, work).unwrap();
        }
        std::fs::read(out.path().join(WEIGHTS_FILE)).unwrap()
    };
    let expected = bytes_after(&[(5, false)]);
    for starts in [&[(1, false)][..], &[(2, true), (5, true), (1, true), (3, false)]] {
        assert!(bytes_after(starts) == expected, "{starts:?}");
    }
}

#[test]
fn shards_of_one_rank_that_disagree_or_use_the_ranks_are_named() {
    let failure = |fault: &'static str| {
        let (group, mut options) = (ProcessGroup::single(), ParallelOptions::new(3));
        let (across, vs) = (options.cross_shard(&group).unwrap(), nn::VarStore::new(Device::Cpu));
        let (weight, ranks) = (vs.root().ones("weight", &[1]), group.clone());
        let step = move |x: &Tensor, info: &StepInfo| {
            match (fault, info.shard) {
                ("skips", 2) | ("first skips", 0) => {
                    return Ok(StepOutput::mean(x.mean(None), 1.0));
                }
                ("panics", 1) => panic!("the user's own"),
                ("group", _) => ranks.barrier()?,
                ("rank", _) => assert_eq!(across.group().rank(), 0),
                _ => {}
            }
            Ok(StepOutput::mean(across.sum("total", &(x * &weight))?.mean(None), 1.0))
        };
        let mut net = DataParallel::new(StepFn::new(step), &vs, &group, options).unwrap();
        net.train_step(&ones(&[3])).unwrap_err().to_string()
    };
    let work = |_: ProcessGroup| -> Result<()> {
        for (fault, expected) in [
            ("skips", "shard 0 called the layer `total`; shard 2 called no layer"),
            ("first skips", "shard 0 called no layer, and finished; shard 1 called the layer"),
            ("panics", "the user's own"),
            ("group", "its ranks are not the shards"),
            ("rank", "its ranks are not the shards"),
        ] {
            assert!(failure(fault).contains(expected), "{}", failure(fault));
        }
        Ok(())
    };
    launch_with(&launcher(2), work).unwrap();
}

#[test]
fn batch_norm_without_a_row_keeps_its_statistics_and_with_one_is_refused() {
    let (across, vs) = (across(&ProcessGroup::single()).unwrap(), nn::VarStore::new(Device::Cpu));
    let config = nn::BatchNormConfig { affine: false, ..Default::default() };
    let norm = SyncBatchNorm::new(vs.root(), 4, config, &across);
    assert_eq!(norm.try_forward(&ones(&[0, 4]), true).unwrap().size(), [0, 4]);
    assert_eq!(vs.variables()["running_var"], ones(&[4]));
    let error = norm.try_forward(&ones(&[1, 4]), true).unwrap_err().to_string();
    assert!(error.contains("more than one value a channel"), "{error}");
}

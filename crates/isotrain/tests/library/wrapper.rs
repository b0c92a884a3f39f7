//! The data-parallel wrapper, against plain tch on the whole batch.
//!
//! Every test runs on new processes, since libtorch's generator is global.

use isotrain::tch::nn::{self, ModuleT, VarStore};
use isotrain::tch::{self, Device, Kind, Tensor};
use isotrain::*;
use isotrain_testkit::launcher;

const DOUBLE: (Kind, Device) = (Kind::Double, Device::Cpu);

fn model(step: impl Fn(&Tensor, &StepInfo) -> StepOutput) -> impl Model<Batch = Tensor> {
    StepFn::new(move |batch: &Tensor, info: &StepInfo| Ok(step(batch, info)))
}

fn wrap<F>(
    vs: &VarStore,
    group: &ProcessGroup,
    shards: usize,
    step: F,
) -> Result<DataParallel<impl Model<Batch = Tensor> + use<F>>>
where
    F: Fn(&Tensor, &StepInfo) -> StepOutput,
{
    DataParallel::new(model(step), vs, group, ParallelOptions::new(shards))
}

fn on_ranks(work: fn(ProcessGroup) -> Result<()>) {
    for nproc in [2, 3] {
        launch_with(&launcher(nproc), work).unwrap();
    }
}

fn failure(work: fn(ProcessGroup) -> Result<()>) -> String {
    let message = launch_with(&launcher(2), work).unwrap_err().to_string();
    // Either rank may be the first to report.
    message.replace("rank 0: ", "").replace("rank 1: ", "")
}

fn store() -> VarStore {
    VarStore::new(Device::Cpu)
}

fn close(actual: &Tensor, expected: &Tensor) {
    assert!(actual.allclose(expected, 1e-12, 1e-12, false), "{actual} is not {expected}");
}

fn gradient_of(loss: &Tensor, parameter: &Tensor) -> Tensor {
    Tensor::run_backward(&[loss], &[parameter], true, false).remove(0)
}

#[test]
fn wrapping_gives_every_rank_the_variables_of_rank_0() {
    on_ranks(|group| {
        let variables = |rank: usize| {
            tch::manual_seed(rank as i64);
            let vs = store();
            for (index, kind) in
                [Kind::Float, Kind::Half, Kind::Float, Kind::Int64, Kind::Int16, Kind::Bool]
                    .into_iter()
                    .enumerate()
            {
                let values = Tensor::randint(3, [index as i64 * 30, 4], DOUBLE).to_kind(kind).tr();
                let _ = vs.root().add(&format!("v{index}"), values, index < 3);
            }
            vs
        };
        let vs = variables(group.rank());
        DataParallel::new((), &vs, &group, ParallelOptions::new(3).bucket_cap_mb(0.0005))?;
        assert_eq!(vs.variables(), variables(0).variables());
        assert!(vs.variables().values().all(|tensor| tensor.data_ptr().addr() % 64 == 0));
        Ok(())
    });
}

#[test]
fn uneven_and_empty_shards_give_the_gradient_of_the_whole_batch() {
    on_ranks(|group| {
        let vs = store();
        let w = vs.root().add("w", Tensor::randn([3], DOUBLE), true);
        let loss = |x: &Tensor| x.mv(&w).sin().mean(None);
        let mut net = wrap(&vs, &group, 7, |x, info| {
            StepOutput::mean(loss(x), info.samples as f64).log("x", x.mean(None))
        })?;
        for samples in [23, 3, 1] {
            let x = Tensor::randn([samples, 3], DOUBLE);
            let summary = net.train_step(&x)?;
            close(&w.grad(), &gradient_of(&loss(&x), &w));
            close(&summary.loss().into(), &loss(&x));
            close(&summary.get("x").unwrap().into(), &x.mean(None));
            assert_eq!(summary.samples(), samples as usize);
            assert_eq!(net.val_step(&x)?, summary);
        }
        Ok(())
    });
}

#[test]
fn a_shard_whose_denominator_is_zero_still_adds_its_loss() {
    on_ranks(|group| {
        let vs = store();
        let w = vs.root().add("w", Tensor::from(2.0), true);
        let mut net = wrap(&vs, &group, 3, |boxes, _| {
            StepOutput::sum(&w * (boxes + 1.0).sum(None), boxes.double_value(&[0]))
        })?;
        let summary = net.train_step(&Tensor::from_slice(&[0.0, 1.0, 3.0]))?;
        assert_eq!((w.grad().double_value(&[]), summary.loss()), (7.0 / 4.0, 14.0 / 4.0));
        let summary = net.train_step(&Tensor::zeros([3], DOUBLE))?;
        assert_eq!((w.grad().double_value(&[]), summary.loss()), (3.0, 6.0));
        Ok(())
    });
}

#[test]
fn unused_and_frozen_parameters_are_left_alone() {
    on_ranks(|group| {
        let vs = store();
        let [always, rare, never, frozen] = ["always", "rare", "never", "frozen"]
            .map(|name| vs.root().add(name, Tensor::from(1.0), true));
        let _ = frozen.set_requires_grad(false);
        let mut net = wrap(&vs, &group, 4, |_, info| match (info.step, info.shard) {
            (0, 3) => StepOutput::sum(&always * &frozen + &rare * 8.0, 1.0).log("only here", 5.0),
            _ => StepOutput::sum(&always * &frozen, 1.0),
        })?;
        let mut sgd = Sgd::new(0.25).with_momentum(0.5).with_weight_decay(1.0);
        let values = || [&always, &rare, &never, &frozen].map(|tensor| tensor.double_value(&[]));
        let batch = Tensor::zeros([4], DOUBLE);

        assert_eq!(net.train_step(&batch)?.get("only here"), Some(5.0));
        sgd.step(net.parameters())?;
        assert_eq!(values(), [0.5, 0.25, 1.0, 1.0]);
        net.train_step(&batch)?;
        assert!(!rare.grad().defined());
        sgd.step(net.parameters())?;
        assert_eq!(values(), [-0.125, 0.25, 1.0, 1.0]);

        let _ = frozen.set_requires_grad(true);
        net.train_step(&batch)?;
        assert_eq!(frozen.grad().double_value(&[]), -0.125);
        Ok(())
    });
}

#[test]
fn a_negative_zero_survives_shards_that_did_not_use_the_parameter() {
    on_ranks(|group| {
        let vs = store();
        let w = vs.root().add("w", Tensor::from(1.0), true);
        let mut net = wrap(&vs, &group, 4, |x, info| {
            StepOutput::sum(if info.shard == 0 { &w * -0.0 } else { x.sum(None) }, 1.0)
        })?;
        net.train_step(&Tensor::zeros([4], DOUBLE))?;
        assert_eq!(w.grad().double_value(&[]).to_bits(), (-0.0_f64).to_bits());
        Ok(())
    });
}

#[test]
fn tied_parameters_are_updated_once_and_their_views_follow() {
    on_ranks(|group| {
        let vs = store();
        let encoder = vs.root().add("encoder", Tensor::randn([3, 3], DOUBLE), true);
        let twin = vs.root().add("twin", encoder.shallow_clone(), true);
        let decoder = vs.root().add("decoder", encoder.tr(), true);
        let loss = |x: &Tensor| x.mm(&encoder).tanh().mm(&twin).mm(&decoder).square().mean(None);
        let mut net =
            wrap(&vs, &group, 3, |x, info| StepOutput::mean(loss(x), info.samples as f64))?;
        for _ in 0..2 {
            let x = Tensor::randn([6, 3], DOUBLE);
            let expected = &encoder - 0.1 * gradient_of(&loss(&x), &encoder);
            net.train_step(&x)?;
            Sgd::new(0.1).step(net.parameters())?;
            close(&twin, &expected);
            close(&net.weights()["decoder"], &expected.tr());
        }
        Ok(())
    });
}

#[test]
fn sparse_gradients_and_replaced_memory_work() {
    on_ranks(|group| {
        let vs = store();
        let mut table = vs.root().add("table", Tensor::zeros([4, 1], DOUBLE), true);
        let weight = table.shallow_clone();
        let mut net = wrap(&vs, &group, 3, |ids, _| {
            StepOutput::sum(Tensor::embedding(&weight, ids, -1, false, true).sum(None), 0.0)
        })?;
        table.set_data(&Tensor::ones([4, 1], DOUBLE));
        let ids = Tensor::from_slice(&[0_i64, 3, 3, 3]);
        net.train_step(&ids)?;
        Sgd::new(1.0).step(net.parameters())?;
        close(&table.squeeze(), &Tensor::from_slice(&[0.0, 1.0, 1.0, -2.0]));

        table.set_data(&Tensor::ones([5, 1], DOUBLE));
        assert!(
            net.train_step(&ids)
                .unwrap_err()
                .to_string()
                .starts_with("variable `table` was replaced")
        );
        Ok(())
    });
}

#[test]
fn shards_start_from_the_same_buffers_and_end_with_those_of_shard_0() {
    on_ranks(|group| {
        for broadcast in [true, false] {
            let vs = store();
            let seen = vs.root().add("seen", Tensor::from(0.0), false);
            let step = |x: &Tensor, _: &StepInfo| {
                let before = seen.double_value(&[]);
                let _ = seen.shallow_clone().g_add_(&x.sum(None));
                StepOutput::sum(before.into(), 1.0)
            };
            let mut net = DataParallel::new(
                model(step),
                &vs,
                &group,
                ParallelOptions::new(4).broadcast_buffers(broadcast),
            )?;
            let batch = Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0]);
            assert_eq!(net.train_step(&batch)?.loss(), 0.0);
            let kept = if broadcast { 0 } else { net.shards().local().start };
            assert_eq!(seen.double_value(&[]), kept as f64 + 1.0);
            assert_eq!(net.val_step(&batch)?.loss(), 1.0);
            assert_eq!(seen.double_value(&[]), 1.0, "validation changes no buffer");
        }
        Ok(())
    });
}

#[test]
fn the_backward_pass_starts_from_the_mean_loss() {
    struct Watched(Tensor, fn(Tensor, f64) -> StepOutput);
    impl Model for Watched {
        type Batch = Tensor;
        fn train_step(&self, x: &Tensor, info: &StepInfo) -> Result<StepOutput> {
            Ok(self.1((x * &self.0).mean(None), info.samples as f64))
        }
        fn backward(&self, loss: &Tensor) -> Result<()> {
            assert_eq!(loss.double_value(&[]), 3.0);
            Ok(loss.f_backward()?)
        }
    }
    on_ranks(|group| {
        for output in [StepOutput::mean, |mean, count| StepOutput::sum(mean * count, count)] {
            let vs = store();
            let weight = vs.root().add("weight", Tensor::from(3.0), true);
            let model = Watched(weight.shallow_clone(), output);
            DataParallel::new(model, &vs, &group, ParallelOptions::new(3))?
                .train_step(&Tensor::ones([4], DOUBLE))?;
            assert_eq!(weight.grad().double_value(&[]), 1.0);
        }
        Ok(())
    });
}

#[test]
fn each_step_phase_and_shard_draws_its_own_numbers() {
    on_ranks(|group| {
        let draw = || Tensor::randint(1 << 40, [], (Kind::Int64, Device::Cpu)).int64_value(&[]);
        let mut net = wrap(&store(), &group, 3, |_, info| {
            StepOutput::sum(0.0.into(), 1.0).log(&info.shard.to_string(), draw())
        })?;
        let mut draws = std::collections::HashSet::new();
        for _ in 0..2 {
            for _ in 0..2 {
                let summary =
                    net.train_phase(&Phase::default(), &net.scatter(&Tensor::zeros([3], DOUBLE))?)?;
                draws.extend(["0", "1", "2"].map(|shard| summary.get(shard).unwrap() as i64));
                draws.extend(group.host().all_gather(&[draw()])?);
            }
            net.finish_step();
        }
        assert_eq!(draws.len(), 4 * (3 + 1), "between phases, all ranks draw the same");
        Ok(())
    });
}

#[test]
fn a_phase_trains_only_its_own_parameters() {
    on_ranks(|group| {
        let vs = store();
        let [critic, maker] =
            ["critic", "maker"].map(|name| (vs.root() / name).add("w", Tensor::from(2.0), true));
        let mut net = wrap(&vs, &group, 3, |_, info| {
            StepOutput::sum(&critic * &maker * if info.phase == "critic" { 1.0 } else { -1.0 }, 1.0)
        })?;
        let shards = net.scatter(&Tensor::zeros([3], DOUBLE))?;
        for name in ["critic", "maker"] {
            net.train_phase(&Phase::new(name).training(&[name]), &shards)?;
            Sgd::new(0.5).step(net.parameters())?;
        }
        assert_eq!([critic.double_value(&[]), maker.double_value(&[])], [1.0, 2.5]);
        assert!(critic.requires_grad());
        let error = net.train_phase(&Phase::new("x").training(&["critc"]), &shards).unwrap_err();
        assert_eq!(
            error.to_string(),
            "phase `x` trains `critc`, but no parameter's name starts so"
        );
        Ok(())
    });
}

#[test]
fn forward_predicts_in_evaluation_mode() {
    on_ranks(|group| {
        let vs = store();
        let module = nn::seq_t()
            .add(nn::batch_norm1d(vs.root(), 2, Default::default()))
            .add_fn_t(|x, train| x.dropout(0.5, train));
        let net = DataParallel::new(Classifier::new(module), &vs, &group, ParallelOptions::new(3))?;
        let x = Tensor::randn([5, 2], (Kind::Float, Device::Cpu));
        assert_eq!(net.forward(&x)?, net.model().module().forward_t(&x, false));
        Ok(())
    });
}

#[test]
fn models_that_differ_fail_at_wrapping_with_the_first_difference() {
    let message = failure(|group| {
        let vs = store();
        let _ = nn::linear(vs.root() / "a", 2, 2, Default::default());
        let _ = nn::linear(vs.root() / "b", 2 + group.rank() as i64, 2, Default::default());
        let _ = vs.root().zeros(&format!("z{}", group.rank()), &[1]);
        DataParallel::new((), &vs, &group, ParallelOptions::new(2)).map(drop)
    });
    assert_eq!(
        message,
        "the ranks' models differ: `b.weight` is a parameter of [2, 2] × Float on rank 0, \
         but a parameter of [2, 3] × Float on rank 1"
    );
}

#[test]
fn ranks_with_different_batches_fail() {
    let message = failure(|group| {
        let mut net = wrap(&store(), &group, 2, |x, _| StepOutput::sum(x.sum(None), 1.0))?;
        net.train_step(&Tensor::full([4], group.rank() as f64, DOUBLE)).map(drop)
    });
    assert!(message.starts_with("the batch of rank 1 has other values than rank 0"), "{message}");
}

#[test]
fn a_loss_that_is_not_one_number_is_an_error() {
    let message = failure(|group| {
        let mut net = wrap(&store(), &group, 2, |x, _| StepOutput::sum(x.copy(), 1.0))?;
        net.train_step(&Tensor::zeros([4], DOUBLE)).map(drop)
    });
    assert_eq!(message, "`loss`: expected one number, not a tensor of shape [2]");
}

#[test]
fn batch_norm_on_one_value_says_which_key_to_change() {
    let message = failure(|group| {
        let vs = store();
        let norm = nn::batch_norm1d(vs.root() / "norm", 2, Default::default());
        let mut net =
            wrap(&vs, &group, 2, |x, _| StepOutput::sum(norm.forward_t(x, true).sum(None), 1.0))?;
        net.train_step(&Tensor::randn([3, 2], (Kind::Float, Device::Cpu))).map(drop)
    });
    assert!(
        message.starts_with("shard 1 has one sample") && message.contains("`norm.running_var`"),
        "{message}"
    );
    assert!(message.contains("raise train.batch_size or lower train.shards"), "{message}");
}

#[test]
fn a_variable_added_after_wrapping_is_an_error() {
    let message = failure(|group| {
        let vs = store();
        let mut net = wrap(&vs, &group, 2, |x, _| StepOutput::sum(x.sum(None), 1.0))?;
        let _ = vs.root().zeros("late", &[1]);
        net.train_step(&Tensor::zeros([4], DOUBLE)).map(drop)
    });
    assert!(message.starts_with("variable `late` was added after"), "{message}");
}

#[test]
fn ranks_that_have_drifted_apart_do_not_save() {
    let message = failure(|group| {
        let vs = store();
        let w = vs.root().zeros("w", &[1]);
        let net = DataParallel::new((), &vs, &group, ParallelOptions::new(2))?;
        let _ = w.detach().fill_(group.rank() as i64);
        net.save("/no/such/folder/weights.safetensors")
    });
    assert!(message.starts_with("the ranks' weights differ: `w`"), "{message}");
}

#[test]
fn the_callers_seed_and_swapped_buffers_are_respected() {
    on_ranks(|group| {
        let vs = store();
        let mut buffer = vs.root().add("buffer", Tensor::from(1.0), false);
        let draws = [1, 2, 1].map(|seed| {
            tch::manual_seed(seed);
            wrap(&store(), &group, 3, |x, _| StepOutput::sum(x.sum(None), 1.0)).unwrap();
            Tensor::randn([], DOUBLE)
        });
        assert!(draws[0] != draws[1] && draws[0] == draws[2]);

        let seen = buffer.shallow_clone();
        let mut net = wrap(&vs, &group, 3, |_, _| StepOutput::sum(seen.copy(), 1.0))?;
        let original = buffer.detach();
        buffer.set_data(&Tensor::from(7.0));
        assert_eq!(net.val_step(&Tensor::zeros([3], DOUBLE))?.loss(), 7.0);
        buffer.set_data(&original);
        assert_eq!(net.val_step(&Tensor::zeros([3], DOUBLE))?.loss(), 1.0);
        Ok(())
    });
}

#[test]
fn a_loop_can_clip_the_gradient_of_all_shards() {
    on_ranks(|group| {
        let vs = store();
        let weight = vs.root().add("weight", Tensor::zeros([2], DOUBLE), true);
        let mut net = wrap(&vs, &group, 3, |batch, info| {
            StepOutput::sum(batch.matmul(&weight).sum(None), info.samples as f64)
        })?;
        net.train_step(&Tensor::from_slice2(&[[9.0, 0.0], [0.0, 9.0], [0.0, 3.0]]))?;
        assert_eq!(net.parameters().gradient_norm()?, 5.0);
        assert_eq!(net.parameters().clip_gradient_norm(9.0)?, 5.0);
        assert_eq!(net.parameters().clip_gradient_norm(1.0)?, 5.0);
        close(&weight.grad(), &(Tensor::from_slice(&[3.0, 4.0]) / (5.0 + 1e-6)));
        Ok(())
    });
}

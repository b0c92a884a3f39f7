//! The wrapping functions, the optimizers and the runner on a device.

use std::cell::RefCell;
use std::rc::Rc;

use isotrain::data::{Loader, LoaderOptions, TensorDataset};
use isotrain::nested::to_cpu;
use isotrain::tch::nn::{self, ModuleT, VarStore};
use isotrain::tch::{self, Kind, Tensor};
use isotrain::{
    Adam, DataParallel, Device, DeviceChoice, Hook, Length, NamedTensors, ParallelOptions,
    ParamGroups, ProcessGroup, RunState, Runner, Sgd, StepFn, StepInfo, StepOutput, Supervised,
    Update, wrap_distributed_model, wrap_non_distributed_model,
};

use crate::{Outcome, launch, ranks};

type Net = Supervised<nn::SequentialT>;

fn model(dropout: f64) -> (Net, VarStore) {
    Device::CPU.seed(1).unwrap();
    let vs = VarStore::new(tch::Device::Cpu);
    let layers = nn::seq_t()
        .add(nn::linear(
            vs.root() / "first",
            5,
            9,
            nn::LinearConfig { bias: false, ..Default::default() },
        ))
        .add(nn::batch_norm1d(vs.root() / "norm", 9, Default::default()))
        .add_fn_t(move |hidden, train| hidden.tanh().dropout(dropout, train))
        .add(nn::linear(vs.root() / "last", 9, 1, Default::default()));
    (Supervised::new(layers, |output, target| (output - target).square().mean(Kind::Float)), vs)
}

fn samples(count: i64) -> (Tensor, Tensor) {
    Device::CPU.seed(2).unwrap();
    let inputs = Tensor::randn([count, 5], (Kind::Float, tch::Device::Cpu));
    (inputs.copy(), inputs.sum_dim_intlist(1, true, None))
}

/// In order, in batches of 12 and 3 shards.
fn runner(
    net: DataParallel<Net>,
    update: Update,
    (inputs, targets): (Tensor, Tensor),
    steps: u64,
) -> Outcome<Runner<Net>> {
    let loader = Loader::new(
        TensorDataset::new(&inputs, &targets)?,
        LoaderOptions::training(12, 0).shuffle(false),
    )?;
    Ok(Runner::new(net, update, loader, Length::Steps(steps)).progress(false))
}

fn wrapped(
    choice: &DeviceChoice,
    group: &ProcessGroup,
    dropout: f64,
) -> Outcome<(DataParallel<Net>, VarStore)> {
    let (model, vs) = model(dropout);
    Ok((wrap_distributed_model(model, &vs, choice, group, ParallelOptions::new(3).seed(0))?, vs))
}

fn weights(vs: &VarStore) -> NamedTensors {
    to_cpu(&NamedTensors::from_iter(vs.variables())).unwrap()
}

#[test]
fn wrapping_moves_the_model_to_the_ranks_device_and_its_inputs_after_it() {
    let work = |group: ProcessGroup, choice: DeviceChoice| -> Outcome {
        let (on_cpu, (inputs, _)) = (model(0.0), samples(4));
        let (net, vs) = wrapped(&choice, &group, 0.0)?;
        let own = if choice.count() > Some(1) { group.local_rank() } else { 0 };
        assert_eq!(net.device().to_string(), format!("{}:{own}", isotrain_testkit::test_device()));
        assert!(vs.variables().values().all(|variable| Device::of(variable) == net.device()));
        let output = net.forward(&inputs)?;
        assert_eq!(Device::of(&output), net.device());
        assert!(to_cpu(&output)?.allclose(&on_cpu.0.forward_t(&inputs, false), 1e-4, 1e-5, false));

        let alone = wrap_non_distributed_model(
            on_cpu.0,
            &on_cpu.1,
            &net.device().into(),
            ParallelOptions::new(1),
        )?;
        assert_eq!(alone.device(), net.device());
        Ok(())
    };
    launch(&ranks(2), work).unwrap();
}

#[test]
fn mps_and_ipu_are_refused_with_a_group_and_an_ipu_alone_stays_on_the_cpu() {
    let work = |group: ProcessGroup, _| -> Outcome {
        let (mps, ipu) = (Device::from(tch::Device::Mps).into(), DeviceChoice::new("ipu")?);
        for (choice, start) in [
            (&mps, "`mps` cannot be used by 2 ranks: a Mac"),
            (&ipu, "`ipu` cannot be used by 2 ranks: libtorch"),
        ] {
            let message = wrapped(choice, &group, 0.0).unwrap_err().to_string();
            assert!(message.starts_with(start), "{message}");
        }
        assert_eq!(mps.for_rank(&ProcessGroup::single())?.to_string(), "mps:0");
        assert_eq!(wrapped(&ipu, &ProcessGroup::single(), 0.0)?.0.device(), Device::CPU);
        Ok(())
    };
    launch(&ranks(2), work).unwrap();
}

#[test]
fn fused_updates_and_clipping_agree_with_the_cpus() {
    let work = |group: ProcessGroup, choice: DeviceChoice| -> Outcome {
        let groups = || ParamGroups::new().no_decay_on_biases_and_norms().scale("last", 0.5, 2.0);
        let updates: [&dyn Fn() -> Update; 4] = [
            &|| Sgd::new(0.05).with_weight_decay(0.1).into(),
            &|| {
                Update::from(
                    Sgd::new(0.05)
                        .with_momentum(0.9)
                        .with_nesterov(true)
                        .with_weight_decay(0.1)
                        .with_groups(groups()),
                )
                .clip_norm(1.5)
            },
            &|| {
                Update::from(
                    Adam::new(0.02)
                        .with_betas(0.8, 0.9)
                        .with_weight_decay(0.1)
                        .with_groups(groups()),
                )
                .clip_value(0.3)
            },
            &|| Adam::adamw(0.02, 0.5).with_eps(1e-3).with_groups(groups()).into(),
        ];
        for update in updates {
            let train = |choice: &DeviceChoice| -> Outcome<_> {
                let (net, vs) = wrapped(choice, &group, 0.0)?;
                runner(net, update(), samples(60), 12)?.run()?;
                Ok(weights(&vs))
            };
            let (here, there) = (train(&DeviceChoice::default())?, train(&choice)?);
            for ((name, there), here) in there.iter().zip(here.values()) {
                assert!(there.allclose(here, 1e-4, 1e-5, false), "{name}: {there} and {here}");
            }
        }
        Ok(())
    };
    launch(&ranks(2), work).unwrap();
}

struct Losses(Rc<RefCell<Vec<Option<f64>>>>, bool);

impl Hook for Losses {
    fn waits_for_steps(&self) -> bool {
        self.1
    }

    fn after_train_step(&mut self, run: &mut RunState) -> isotrain::Result<()> {
        self.0.borrow_mut().push(run.step_summary().get("loss"));
        Ok(())
    }
}

#[test]
fn a_hook_that_waits_sees_each_steps_own_values_and_changes_no_bit() {
    let work = |group: ProcessGroup, choice: DeviceChoice| -> Outcome {
        let train = |waits: bool| -> Outcome<_> {
            let ((net, vs), losses) = (wrapped(&choice, &group, 0.3)?, Rc::default());
            // It is enough that one rank's hook waits.
            let hook = Losses(Rc::clone(&losses), waits && group.rank() == 1);
            runner(net, Update::from(Adam::new(0.01)).clip_norm(1.0), samples(96), 6)?
                .hook(hook)
                .run()?;
            Ok((weights(&vs), losses.take()))
        };
        let ((waited, on_time), (ran_ahead, late)) = (train(true)?, train(false)?);
        assert!(waited == ran_ahead);
        assert!(on_time.iter().all(Option::is_some));
        assert_eq!((late[0], &late[1..5]), (None, &on_time[..4]));
        Ok(())
    };
    launch(&ranks(2), work).unwrap();
}

#[test]
fn a_nan_that_is_seen_a_step_late_names_its_step_and_shard_and_spoils_no_variable() {
    let work = |group: ProcessGroup, choice: DeviceChoice| -> Outcome {
        let train = |steps: u64| -> Outcome<_> {
            let ((net, vs), data) = (wrapped(&choice, &group, 0.3)?, samples(96));
            let _ = data.1.get(2 * 12 + 9).fill_(f64::NAN);
            let outcome = runner(net, Sgd::new(0.1).with_momentum(0.9).into(), data, steps)?.run();
            Ok((weights(&vs), outcome.err().map(|error| error.to_string())))
        };
        let ((sound, no_error), (kept, error)) = (train(2)?, train(8)?);
        assert_eq!(no_error, None);
        assert!(
            error.as_ref().is_some_and(|error| error
                .starts_with("step 3: the loss is NaN in shard 2, on samples [32, 33, 34, 35]")),
            "{error:?}"
        );
        assert!(kept == sound);
        Ok(())
    };
    launch(&ranks(2), work).unwrap();
}

#[test]
fn draws_on_the_device_do_not_depend_on_the_ranks() {
    let work = |group: ProcessGroup, choice: DeviceChoice| -> Outcome {
        let loss = |group: &ProcessGroup, device: Device| -> Outcome<f64> {
            let step = StepFn::new(|batch: &Tensor, _: &StepInfo| {
                Ok(StepOutput::sum(batch.rand_like().sum(Kind::Float), 1.0))
            });
            let mut net = wrap_distributed_model(
                step,
                &model(0.0).1,
                &device.into(),
                group,
                ParallelOptions::new(3).seed(5),
            )?;
            Ok(net.train_step(&samples(6).0)?.loss())
        };
        let device = choice.for_rank(&group)?;
        assert_eq!(loss(&group, device)?, loss(&ProcessGroup::single(), device)?);
        Ok(())
    };
    launch(&ranks(3), work).unwrap();
}

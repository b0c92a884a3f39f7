//! Optimizers, clipping, schedules, the moving average and mixed precision, against PyTorch.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use isotrain::data::{Loader, LoaderOptions, TensorDataset};
use isotrain::hooks::{Ema, Scheduler};
use isotrain::tch::{Device, Kind, Tensor, nn};
use isotrain::*;
use isotrain_testkit::{launcher, oracle};

type Net = DataParallel<Classifier<nn::Sequential>>;

fn data() -> (Tensor, Tensor) {
    let numbers = |count| Tensor::arange(count, (Kind::Int64, Device::Cpu));
    (
        numbers(32 * 5).to_kind(Kind::Double).square().sin().view([32, 5]),
        numbers(32).square().remainder(7).remainder(3),
    )
}

fn in_order(kind: Kind) -> Result<Loader<(Tensor, Tensor)>> {
    let (x, labels) = data();
    Ok(Loader::new(TensorDataset::new(&x.to_kind(kind), &labels)?, LoaderOptions::validation(16))?)
}

fn net(case: &str, group: &ProcessGroup) -> Result<Net> {
    let mut vs = nn::VarStore::new(Device::Cpu);
    let linear =
        |name, inputs, outputs| nn::linear(vs.root() / name, inputs, outputs, Default::default());
    let mut model =
        Classifier::new(nn::seq().add(linear(0, 5, 8)).add_fn(Tensor::tanh).add(linear(2, 8, 3)));
    // In half precision the order of a sum matters too much to compare across shards.
    let options = match case {
        "bf16" => ParallelOptions::new(1).precision(Precision::Bf16),
        "fp16" => ParallelOptions::new(1).precision(Precision::Fp16),
        _ => {
            vs.double();
            ParallelOptions::new(3)
        }
    };
    match case {
        "adamw" => model = model.with_class_weights(&[1.0, 0.25, 3.0]).with_label_smoothing(0.1),
        "cycle" => freeze(&vs, "2.")?,
        // Large enough that the first loss scale overflows.
        "fp16" => drop(vs.variables()["2.weight"].detach().g_mul_scalar_(64)),
        _ => {}
    }
    DataParallel::new(model, &vs, group, options)
}

fn train(case: &str, update: impl Into<Update>, group: &ProcessGroup, out: &Path) -> Result<()> {
    let net = net(case, group)?;
    net.save(out.join(format!("{case}.safetensors")))?;
    let loader = in_order(net.weights()["0.bias"].kind())?;
    let mut runner = Runner::new(net, update, loader, Length::Steps(20)).hook(Ema::new(0.9));
    if case == "cycle" {
        let cycle = |start, end| Schedule::by_step(Curve::OneCycle { start, peak_at: 0.3, end });
        runner = runner
            .hook(Scheduler::lr(cycle(0.04, 4e-6)))
            .hook(Scheduler::momentum(cycle(0.95 / 0.85, 0.95 / 0.85)));
    }
    runner.work_dir(out.join(case)).progress(false).run().map(drop)
}

struct Rates(Rc<RefCell<Vec<f64>>>);

impl Hook for Rates {
    fn before_train_step(&mut self, run: &mut RunState) -> Result<()> {
        self.0.borrow_mut().push(run.optimizer().lr());
        Ok(())
    }
}

fn schedules(group: &ProcessGroup) -> Result<serde_json::Value> {
    let warm = |shape| {
        Schedule::by_step(Curve::Exponential { gamma: 0.9 })
            .with_warmup(Warmup::new(shape, 10, 0.2))
    };
    let schedules = [
        ("constant", Schedule::by_step(Curve::Constant)),
        ("step", Schedule::by_step(Curve::Step { every: 7, gamma: 0.5 })),
        ("multi_step", Schedule::by_step(Curve::MultiStep { milestones: vec![5, 30], gamma: 0.1 })),
        ("exponential", Schedule::by_step(Curve::Exponential { gamma: 0.9 })),
        ("polynomial", Schedule::by_step(Curve::Polynomial { power: 2.0, end: 0.0 })),
        ("cosine", Schedule::by_step(Curve::Cosine { end: 0.1 })),
        ("restarts", Schedule::by_step(Curve::CosineRestarts { period: 6, growth: 1, end: 0.1 })),
        ("growing", Schedule::by_step(Curve::CosineRestarts { period: 4, growth: 2, end: 0.0 })),
        ("one_cycle", Schedule::by_step(Curve::OneCycle { start: 0.04, peak_at: 0.3, end: 4e-6 })),
        ("by_epoch", Schedule::by_epoch(Curve::Cosine { end: 0.0 })),
        ("linear", warm(WarmupShape::Linear)),
        ("flat", warm(WarmupShape::Constant)),
        ("rising", warm(WarmupShape::Exponential)),
    ];
    let values =
        |schedule: Schedule| (0..40).map(|step| schedule.multiple(step, 4, 40)).collect::<Vec<_>>();
    let mut all: serde_json::Value =
        schedules.into_iter().map(|(name, schedule)| (name, values(schedule))).collect();

    let scores: Vec<_> =
        (0..40).map(|step| f64::from(1 + step / 9) + f64::from(step % 9) * 1e-6).collect();
    let (rates, mut next_score) = (Rc::new(RefCell::new(Vec::new())), scores.clone().into_iter());
    Runner::new(net("plateau", group)?, Sgd::new(1.0), in_order(Kind::Double)?, Length::Steps(40))
        .validate_on(in_order(Kind::Double)?)
        .workflow(&[Stage::TrainSteps(1), Stage::Validate])
        .metric(move |_: &Outputs| Ok(vec![("score".into(), next_score.next().unwrap())]))
        .hook(Scheduler::lr(Schedule::by_step(Curve::Plateau {
            maximize: Some(true),
            metric: "score".into(),
            gamma: 0.5,
            patience: 2,
        })))
        .hook(Rates(Rc::clone(&rates)))
        .progress(false)
        .run()?;
    (all["plateau"], all["scores"]) = (rates.take().into(), scores.into());
    Ok(all)
}

#[test]
fn everything_agrees_with_torch_optim() {
    let work = |group: ProcessGroup| -> Result<()> {
        let out = PathBuf::from(std::env::var_os("OUT").unwrap());
        let groups = || {
            ParamGroups::new()
                .no_decay_on_biases_and_norms()
                .scale("0.b", 3.0, 1.0)
                .scale("0.", 0.5, 2.0)
        };
        let sgd = Sgd::new(0.01).with_momentum(0.9).with_weight_decay(0.1).with_groups(groups());
        train("sgd", Update::from(sgd).clip_value(0.05).clip_norm(0.1), &group, &out)?;
        train(
            "adam",
            Adam::new(0.01).with_betas(0.8, 0.99).with_eps(1e-6).with_weight_decay(0.1),
            &group,
            &out,
        )?;
        train("adamw", Adam::adamw(0.01, 0.1).with_groups(groups()), &group, &out)?;
        train("cycle", Adam::adamw(0.01, 0.1).with_betas(0.85, 0.999), &group, &out)?;
        let schedules = schedules(&group)?;
        if group.is_master() {
            train("bf16", Sgd::new(0.1), &ProcessGroup::single(), &out)?;
            train("fp16", Sgd::new(0.1), &ProcessGroup::single(), &out)?;
            let (x, labels) = data();
            files::save_tensors(
                &out.join("data.safetensors"),
                &[("x".into(), x), ("labels".into(), labels)].into(),
            )?;
            std::fs::write(out.join("schedules.json"), schedules.to_string())?;
        }
        Ok(())
    };
    let folder = tempfile::tempdir().unwrap();
    launch_with(&launcher(2).env("OUT", folder.path()), work).unwrap();
    oracle("optimizers.py", &[&folder.path()]);
}

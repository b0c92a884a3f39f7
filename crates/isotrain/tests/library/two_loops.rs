//! One model, trained by the Rust loop and by the Python loop.

use std::path::{Path, PathBuf};

use isotrain::data::{Loader, LoaderOptions, TensorDataset};
use isotrain::hooks::{Ema, Scheduler};
use isotrain::tch::{self, Device, Kind, Tensor, nn};
use isotrain::*;
use isotrain_testkit::{launcher, oracle};

/// Leaves the data and the first weights in `start.safetensors`.
fn train(group: &ProcessGroup, update: Update, out: &Path) -> Result<()> {
    tch::manual_seed(0);
    let vs = nn::VarStore::new(Device::Cpu);
    let module = nn::seq_t()
        .add(nn::linear(vs.root() / "hidden", 6, 32, Default::default()))
        .add(nn::batch_norm1d(vs.root() / "norm", 32, Default::default()))
        .add_fn_t(|x, train| x.relu().dropout(0.25, train))
        .add(nn::linear(vs.root() / "out", 32, 3, Default::default()));
    let x = Tensor::randn([100, 6], (Kind::Float, Device::Cpu));
    let y = x.narrow(1, 0, 3).argmax(1, false);
    let loader = |options| Loader::new(TensorDataset::new(&x, &y).unwrap(), options);
    if group.is_master() {
        let mut start = Vec::from_iter(vs.variables());
        start.extend([("x".into(), x.copy()), ("y".into(), y.copy())]);
        Tensor::write_safetensors(&start, out.with_file_name("start.safetensors"))?;
    }
    let model = Supervised::new(module, Tensor::cross_entropy_for_logits);
    let net = DataParallel::new(model, &vs, group, ParallelOptions::new(5).seed(11))?;
    let batches = loader(LoaderOptions::training(23, 4))?;
    Runner::new(net, update.clip_norm(0.5), batches, Length::Epochs(3))
        .validate_on(loader(LoaderOptions::validation(40))?)
        .hook(Scheduler::lr(Schedule::by_step(Curve::Exponential { gamma: 0.9 })))
        .hook(Ema::new(0.75))
        .work_dir(out)
        .progress(false)
        .run()?;
    Ok(())
}

#[test]
fn both_loops_give_the_same_bytes() {
    let folder = tempfile::tempdir().unwrap();
    launch_with(&launcher(2).env("OUT", folder.path()), |group| {
        let out = PathBuf::from(std::env::var_os("OUT").unwrap());
        let sgd = Sgd::new(0.1).with_momentum(0.9).with_nesterov(true).with_weight_decay(0.01);
        train(&group, sgd.into(), &out.join("sgd"))?;
        train(&group, Adam::adamw(0.01, 0.1).into(), &out.join("adamw"))
    })
    .unwrap();
    for optimizer in ["sgd", "adamw"] {
        let [start, rust, python] =
            ["start.safetensors", optimizer, &format!("python-{optimizer}")]
                .map(|name| folder.path().join(name));
        oracle("python_loop.py", &[&start, &optimizer, &python]);
        for file in [WEIGHTS_FILE, EMA_WEIGHTS_FILE, "fingerprints.bin"] {
            let read = |run: &Path| std::fs::read(run.join(file)).unwrap();
            assert!(read(&rust) == read(&python), "{optimizer}: {file}");
        }
    }
}

//! A rank that dies under the crate's runner, while the others go on.

use std::path::PathBuf;

use isotrain::cross_shard::CrossShard;
use isotrain::data::{Loader, LoaderOptions, TensorDataset};
use isotrain::hooks::Ema;
use isotrain::tch::{self, Device, Kind, Tensor, nn};
use isotrain::*;
use isotrain_testkit::launcher;

/// Each shard has its own `offset`. Rank 0 dies in the middle of step 4, and its heir in step 7.
struct Mortal {
    linear: nn::Linear,
    offset: Tensor,
    across: CrossShard,
    group: ProcessGroup,
}

impl Model for Mortal {
    type Batch = (Tensor, Tensor);

    fn train_step(&self, (x, y): &Self::Batch, info: &StepInfo) -> Result<StepOutput> {
        let logits = x.dropout(0.2, true).apply(&self.linear) + &self.offset;
        self.offset.data().copy_(&logits.detach().mean_dim(0, false, Kind::Float));
        let logits = &logits - self.across.sum("mean", &logits.mean(Kind::Float))?;
        let (generation, is_master) = (self.group.host().generation(), self.group.is_master());
        if self.group.world_size() > 1 && is_master && info.step == 3 + 3 * generation {
            std::process::abort();
        }
        Ok(StepOutput::mean(logits.cross_entropy_for_logits(y), info.samples as f64))
    }
}

/// It draws before each step, and notes each change of the ranks.
struct Noting(PathBuf);

impl Hook for Noting {
    fn before_train_step(&mut self, run: &mut RunState) -> Result<()> {
        let drawn = Tensor::rand([], (Kind::Double, Device::Cpu)).double_value(&[]);
        run.optimizer_mut().set_lr(drawn / 10.0);
        Ok(())
    }

    fn after_ranks_changed(&mut self, run: &mut RunState) -> Result<()> {
        let name = format!(
            "step {} rank {} of {}",
            run.step(),
            run.group().rank(),
            run.group().world_size()
        );
        Ok(std::fs::write(self.0.join(name), "")?)
    }
}

fn train(group: &ProcessGroup, folder: PathBuf) -> Result<()> {
    tch::manual_seed(0);
    let (vs, mut options) =
        (nn::VarStore::new(Device::Cpu), ParallelOptions::new(4).seed(1).broadcast_buffers(false));
    let model = Mortal {
        linear: nn::linear(vs.root(), 4, 3, Default::default()),
        offset: vs.root().zeros_no_train("offset", &[3]),
        across: options.cross_shard(group)?,
        group: group.clone(),
    };
    let x = Tensor::randn([48, 4], (Kind::Float, Device::Cpu));
    let data = TensorDataset::new(&x, &x.narrow(1, 0, 3).argmax(1, false))?;
    let (net, loader) = (
        DataParallel::new(model, &vs, group, options)?,
        Loader::new(data, LoaderOptions::training(12, 0))?,
    );
    let runner = Runner::new(net, Sgd::new(0.1), loader, Length::Steps(10)).progress(false);
    runner.hook(Ema::new(0.5)).hook(Noting(folder.clone())).work_dir(folder).run().map(drop)
}

#[test]
fn hooks_see_the_ranks_change_and_each_shards_buffers_survive() {
    let folder = tempfile::tempdir().unwrap();
    launch_with(&launcher(3).min_nproc(1).env("OUT", folder.path()), |group| {
        let folder = PathBuf::from(std::env::var_os("OUT").unwrap());
        train(&group, folder.join("broken"))?;
        train(&ProcessGroup::single(), folder.join("unbroken"))
    })
    .unwrap();
    let read = |run: &str, file: &str| std::fs::read(folder.path().join(run).join(file)).unwrap();
    for file in [WEIGHTS_FILE, EMA_WEIGHTS_FILE, "fingerprints.bin"] {
        assert!(read("broken", file) == read("unbroken", file), "{file}");
    }
    for change in ["step 3 rank 0 of 2", "step 3 rank 1 of 2", "step 6 rank 0 of 1"] {
        read("broken", change);
    }
}

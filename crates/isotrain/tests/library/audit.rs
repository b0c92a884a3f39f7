//! A rank that computes wrongly, in the crate's runner.

use std::cell::Cell;

use isotrain::cross_shard::CrossShard;
use isotrain::data::{Loader, LoaderOptions, TensorDataset};
use isotrain::tch::{self, Device, Kind, Tensor, nn};
use isotrain::*;
use isotrain_testkit::launcher;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// One bit of a gradient.
    Flip,
    NotFinite,
    Clock,
}

/// The fault comes in step 3, so many times.
struct Planted {
    linear: nn::Linear,
    /// It takes the logits' mean over all shards.
    across: Option<CrossShard>,
    /// A buffer, which is each shard's own if there is `across`.
    offset: Tensor,
    fault: Fault,
    strikes: Cell<u32>,
    step: Cell<u64>,
}

impl Planted {
    fn is_struck(&self, fault: Fault) -> bool {
        let is_struck = self.fault == fault && self.step.get() == 2 && self.strikes.get() > 0;
        self.strikes.set(self.strikes.get() - u32::from(is_struck));
        is_struck
    }
}

impl Model for Planted {
    type Batch = (Tensor, Tensor);

    fn train_step(&self, (x, y): &Self::Batch, info: &StepInfo) -> Result<StepOutput> {
        self.step.set(info.step);
        let mut logits = x.dropout(0.2, true).apply(&self.linear);
        if self.is_struck(Fault::NotFinite) {
            logits *= f64::NAN;
        } else if self.is_struck(Fault::Clock) {
            logits *=
                f64::from(std::time::UNIX_EPOCH.elapsed().unwrap().subsec_micros() % 9973) / 1e4;
        }
        if let Some(across) = &self.across {
            logits = &logits + &self.offset - across.sum("mean", &logits.mean(Kind::Float))?;
            self.offset.data().copy_(&x.mean_dim(0, false, Kind::Float).narrow(0, 0, 3));
        }
        Ok(StepOutput::mean(logits.cross_entropy_for_logits(y), info.samples as f64))
    }

    fn backward(&self, loss: &Tensor) -> Result<()> {
        loss.f_backward()?;
        if self.is_struck(Fault::Flip) {
            let _ = self.linear.ws.grad().view_dtype(Kind::Int).get(0).get(0).bitwise_xor_(1);
        }
        Ok(())
    }
}

fn ending(
    group: &ProcessGroup,
    fault: Fault,
    strikes: u32,
    audit_every: Option<u64>,
    is_coupled: bool,
) -> Result<String> {
    tch::manual_seed(0);
    let vs = nn::VarStore::new(Device::Cpu);
    let linear = nn::linear(vs.root(), 4, 3, Default::default());
    let x = Tensor::randn([48, 4], (Kind::Float, Device::Cpu));
    let data = TensorDataset::new(&x, &x.narrow(1, 0, 3).argmax(1, false))?;
    let mut options = ParallelOptions::new(3).seed(1).broadcast_buffers(!is_coupled);
    let (across, offset) = (
        is_coupled.then(|| options.cross_shard(group)).transpose()?,
        vs.root().zeros_no_train("offset", &[3]),
    );
    let model = Planted { linear, across, offset, fault, strikes: strikes.into(), step: 0.into() };
    let net = DataParallel::new(model, &vs, group, options)?;
    let loader = Loader::new(data, LoaderOptions::training(12, 0))?;
    let runner = Runner::new(net, Sgd::new(0.1), loader, Length::Steps(7));
    Ok(match runner.audit_every(audit_every).progress(false).run() {
        Ok(finished) => finished.fingerprint.unwrap(),
        Err(error) => error.to_string(),
    })
}

#[test]
fn the_rank_at_fault_is_named_or_else_the_model() {
    for ranks in [2, 3] {
        launch_with(&launcher(ranks), |group| {
            [false, true].into_iter().try_for_each(|is_coupled| -> Result<()> {
                let ending =
                    |group, fault, strikes, every| ending(group, fault, strikes, every, is_coupled);
                let single = ProcessGroup::single();
                let (last, always) = (group.world_size() - 1, u32::MAX);
                let on_last = |strikes| if group.rank() == last { strikes } else { 0 };
                let name =
                    |rank: usize| format!("rank {rank} on {}", group.host().host_names()[rank]);
                let sound = ending(&group, Fault::None, 0, None)?;
                assert_eq!((sound.len(), &sound), (16, &ending(&group, Fault::None, 0, Some(1))?));
                assert_eq!(sound, ending(&single, Fault::None, 0, Some(2))?);
                let steady = match last {
                    1 => {
                        format!(
                            "{} and {} each give shard 2 a gradient of their own",
                            name(0),
                            name(1)
                        )
                    }
                    _ => format!("{} is at fault: it gives shard 2 another gradient", name(last)),
                };
                for (fault, strikes, every, expected) in [
                    (
                        Fault::Flip,
                        on_last(1),
                        Some(1),
                        format!("step 3: {} is at fault: it once", name(last)),
                    ),
                    (Fault::Flip, on_last(always), Some(1), steady),
                    (
                        Fault::Clock,
                        always,
                        Some(1),
                        "step 3: the model is not deterministic".into(),
                    ),
                    (
                        Fault::NotFinite,
                        on_last(1),
                        None,
                        // A collective has spread it to all shards by then.
                        if is_coupled {
                            "NaN, and is finite".into()
                        } else {
                            format!("in shard 2, on {}, and is finite", name(last))
                        },
                    ),
                    (
                        Fault::NotFinite,
                        on_last(always),
                        None,
                        format!("but {} finds it finite", name(0)),
                    ),
                    (Fault::NotFinite, always, None, "Rank 1 finds the same, so no machine".into()),
                ] {
                    let found = ending(&group, fault, strikes, every)?;
                    assert!(found.contains(&expected), "{found}");
                }
                Ok(())
            })
        })
        .unwrap();
    }
}

//! The wrapper and the runner over Gloo.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use isotrain::comm::{Backend, Traffic};
use isotrain::data::{Loader, LoaderOptions, TensorDataset};
use isotrain::tch::nn::VarStore;
use isotrain::tch::{self, Device, Kind, Tensor};
use isotrain::*;
use isotrain_testkit::{launcher, succeed_on_hosts};
use isotrain_torch::self_adjoint;

const FLOAT: (Kind, Device) = (Kind::Float, Device::Cpu);
/// Each parameter is a piece of its own.
const LENGTH: i64 = 1 << 20;

fn parameters<const N: usize>(vs: &VarStore) -> [Tensor; N] {
    tch::manual_seed(0);
    std::array::from_fn(|index| {
        vs.root().add(&format!("p{index}"), Tensor::randn([LENGTH], FLOAT), true)
    })
}

fn term(parameter: &Tensor, batch: &Tensor) -> Tensor {
    (parameter * batch.sum(None)).sin().sum(None)
}

/// The gradients of 7 shards, of which the last is empty, in two steps.
fn gradients(
    group: &ProcessGroup,
    reduce: Reduce,
    loss: fn(&[Tensor; 4], &Tensor, &StepInfo) -> Result<Tensor>,
) -> Result<Vec<Option<Tensor>>> {
    let vs = VarStore::new(Device::Cpu);
    let all = parameters(&vs);
    let model = StepFn::new(|batch: &Tensor, info: &StepInfo| {
        Ok(StepOutput::sum(loss(&all, batch, info)?, 0.7))
    });
    let mut net = DataParallel::new(model, &vs, group, ParallelOptions::new(7).reduce(reduce))?;
    let mut found = Vec::new();
    for samples in [6, 9] {
        net.train_step(&Tensor::linspace(0.1, 2.0, samples, FLOAT))?;
        found.extend(
            all.iter().map(|parameter| parameter.grad().defined().then(|| parameter.grad().copy())),
        );
    }
    Ok(found)
}

fn assert_as_alone(loss: fn(&[Tensor; 4], &Tensor, &StepInfo) -> Result<Tensor>) {
    let work = |group: ProcessGroup| -> Result<()> {
        let alone = gradients(&ProcessGroup::single(), Reduce::Tree, loss)?;
        assert!(gradients(&group, Reduce::Tree, loss)? == alone);
        let native = gradients(&group, Reduce::Native, loss)?;
        assert!(native != alone);
        let is_close = |pair: (&Option<Tensor>, &Option<Tensor>)| match pair {
            (Some(native), Some(tree)) => native.allclose(tree, 1e-5, 1e-5, false),
            (native, tree) => native.is_none() && tree.is_none(),
        };
        assert!(native.iter().zip(&alone).all(is_close));
        Ok(())
    };
    succeed_on_hosts("aba", || launch_with(&launcher(1), work).unwrap());
}

#[test]
fn gradients_that_come_out_of_order_or_not_at_all_have_the_bits_of_one_process() {
    assert_as_alone(|[first, second, _never, rare], batch, info| {
        let loss = term(second, batch) + term(first, batch);
        Ok(if info.shard == 3 { loss + term(rare, batch) } else { loss })
    });
}

#[test]
fn a_gradient_that_comes_again_after_its_piece_has_left_is_not_lost() {
    assert_as_alone(|[first, .., last], batch, _| {
        // As in reentrant checkpointing, this layer's backward pass runs one of its own.
        let inner = Mutex::new((last.shallow_clone(), batch.shallow_clone()));
        let layer = self_adjoint(first, move |_, order| {
            let (last, batch) = &*inner.lock().unwrap();
            (order > 0).then(|| tch::with_grad(|| term(last, batch).backward()));
            Ok(())
        })?;
        Ok(term(&layer, batch) + term(last, batch))
    });
}

#[test]
fn the_last_layers_sum_arrives_while_the_backward_pass_waits_for_it() {
    let work = |group: ProcessGroup| -> Result<()> {
        let vs = VarStore::new(Device::Cpu);
        let [first, last] = parameters(&vs);
        let step = |batch: &Tensor, _: &StepInfo| {
            let (group, before) = (group.clone(), group.host().traffic()?.bytes);
            let layer = self_adjoint(&first, move |_, order| {
                let began = Instant::now();
                while order > 0
                    && !group
                        .host()
                        .traffic()
                        .is_ok_and(|sent| sent.bytes >= before + 4 * LENGTH as u64)
                {
                    assert!(began.elapsed() < Duration::from_secs(120), "nothing was sent");
                    std::thread::sleep(Duration::from_millis(200));
                }
                Ok(())
            })?;
            Ok(StepOutput::sum(term(&layer, batch) + term(&last, batch), 1.0))
        };
        let mut net = DataParallel::new(StepFn::new(step), &vs, &group, ParallelOptions::new(2))?;
        net.train_step(&Tensor::ones([2], FLOAT)).map(drop)
    };
    launch_with(&launcher(2).backend(Backend::Gloo), work).unwrap();
}

/// Notes what this rank has sent by the end of each step.
struct Meter(Arc<Mutex<Vec<Traffic>>>);

impl Hook for Meter {
    fn after_train_step(&mut self, run: &mut RunState) -> Result<()> {
        self.0.lock().unwrap().push(run.group().host().traffic()?);
        Ok(())
    }
}

/// The formulas of `docs/scaling.md`.
#[test]
fn a_step_sends_what_the_formulas_say() {
    let work = |group: ProcessGroup| -> Result<()> {
        let (vs, readings) = (VarStore::new(Device::Cpu), Arc::default());
        let [first, last] = parameters(&vs);
        let _statistics = vs.root().zeros_no_train("statistics", &[1024]);
        let step = StepFn::new(|(batch, _): &(Tensor, Tensor), _: &StepInfo| {
            Ok(StepOutput::sum((&first + &last).sum(None) * batch.sum(None), 1.0))
        });
        let (ranks, hosts) = (group.world_size(), group.host().hosts() as i64);
        let net = DataParallel::new(step, &vs, &group, ParallelOptions::new(ranks))?;
        let loader = Loader::new(
            TensorDataset::new(&Tensor::ones([64], FLOAT), &Tensor::ones([64], FLOAT))?,
            LoaderOptions::training(ranks, 0),
        )?;
        Runner::new(net, Sgd::new(0.0), loader, Length::Steps(2))
            .progress(false)
            .hook(Meter(Arc::clone(&readings)))
            .run()?;

        let [before, after] = readings.lock().unwrap()[..] else { unreachable!() };
        let mut sent = [after.messages - before.messages, after.bytes - before.bytes]
            .map(|count| count as i64);
        group.host().all_reduce(&mut sent, ReduceOp::Sum)?;
        let (pieces, gradient, buffers) = (2, 8 * LENGTH, 4096);
        let collectives = 5 + pieces + 1;
        assert_eq!(sent[0], (hosts - 1) * (hosts * (collectives + 2 * pieces) + 1));
        let control = (sent[1] / (hosts - 1) - 2 * gradient - buffers) / ranks as i64;
        assert!((48 * collectives..48 * collectives + 125).contains(&control), "{control}");
        Ok(())
    };
    for hosts in ["ab", "abc", "aabb", "abcde", "aabbccddeeffgghh"] {
        succeed_on_hosts(hosts, || launch_with(&launcher(1), work).unwrap());
    }
}

//! Every collective on a device's tensors, against the CPU's, which the conformance suite holds to the tree.

use isotrain::comm::Backend;
use isotrain::tch::{self, Kind, Tensor};
use isotrain::{Device, DeviceChoice, ProcessGroup, ReduceOp};
use isotrain_testkit::{succeed_on_hosts, test_device};

use crate::{Outcome, launch, ranks};

const KINDS: [Kind; 8] = [
    Kind::Float,
    Kind::Double,
    Kind::Half,
    Kind::BFloat16,
    Kind::Int64,
    Kind::Int,
    Kind::Uint8,
    Kind::Bool,
];

/// Of mixed signs and sizes, so that another order of addition gives other bits. It is not contiguous.
fn values(rows: i64, kind: Kind) -> Tensor {
    let normal = || Tensor::randn([3, rows], (Kind::Float, tch::Device::Cpu));
    let values = normal() * (normal() * 1.5).exp();
    if kind == Kind::Uint8 { values.abs().clamp_max(255.0) } else { values }
        .to_kind(kind)
        .transpose(0, 1)
}

fn check(group: ProcessGroup, choice: DeviceChoice) -> Outcome {
    let (device, ranks) = (choice.for_rank(&group)?, group.world_size());
    device.make_current()?;
    let detour = group.connect(device)?;
    let has_own_device = choice.count() >= Some(ranks) || detour.is_none();
    let is_wanted = match group.host().backend() {
        Backend::Auto => ranks > 1 && has_own_device,
        other => other == Backend::Nccl,
    };
    assert_eq!(group.is_connected(device), is_wanted, "{detour:?}");
    Device::CPU.seed(group.rank() as u64)?;
    let same = |actual: &Tensor, expected: &Tensor, what: &str| {
        assert_eq!(Device::of(actual), device, "{what}");
        let [actual, expected] =
            [actual, expected].map(|tensor| Device::CPU.place(tensor).unwrap());
        assert!(actual.equal(&expected), "{what} of {:?} × {:?}", actual.size(), actual.kind());
    };
    for (kind, rows) in
        KINDS.into_iter().flat_map(|kind| [0, 1, 7 * ranks as i64, 3001].map(|rows| (kind, rows)))
    {
        let own = values(rows, kind);
        let pair = || (device.place(&own.transpose(0, 1)).unwrap().transpose(0, 1), own.copy());
        let (mut there, mut here) = pair();
        same(&group.all_gather(&there)?, &group.all_gather(&here)?, "all_gather");
        [&mut there, &mut here]
            .into_iter()
            .try_for_each(|tensor| group.broadcast(tensor, ranks - 1))?;
        same(&there, &here, "broadcast");
        for op in [ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max] {
            let (mut there, mut here) = pair();
            if rows % ranks as i64 == 0 {
                same(
                    &group.reduce_scatter(&there, op)?,
                    &group.reduce_scatter(&here, op)?,
                    "reduce_scatter",
                );
            }
            [&mut there, &mut here]
                .into_iter()
                .try_for_each(|tensor| group.all_reduce(tensor, op))?;
            same(&there, &here, &format!("all_reduce({op})"));
        }
        let (mut mean, mut sum) = pair();
        group.all_reduce(&mut sum, ReduceOp::Sum)?;
        match group.all_reduce(&mut mean, ReduceOp::Mean) {
            Ok(()) => same(&mean, &(device.place(&sum)? / ranks as f64), "the mean"),
            Err(error) => {
                assert!(!own.is_floating_point() && error.to_string().starts_with("a mean needs"))
            }
        }
    }
    for (shards, rows) in [(3, 1), (7, 5000), (13, 33), (47, 1000)] {
        let subtrees = group.host().shards(shards)?.subtrees(group.rank());
        let mut here = Vec::from_iter(subtrees.iter().map(|_| values(rows, Kind::Float)));
        let mut there =
            here.iter().map(|partial| device.place(partial)).collect::<Result<Vec<_>, _>>()?;
        [&mut there, &mut here]
            .into_iter()
            .try_for_each(|partials| group.sum_shards(shards, partials, 4.0))?;
        same(&there[0], &here[0], &format!("the sum of {shards} shards"));
    }
    let mut own = device.zeros(&[1000], Kind::Float)?.fill_(group.rank() as f64);
    group.sum_natively(&mut own, 2.0)?;
    same(&own, &own.full_like((ranks * (ranks - 1)) as f64 / 4.0), "the native sum");
    Ok(())
}

#[test]
fn collectives_give_the_bits_of_the_cpus_on_every_transport() {
    let run = |count, backend| {
        launch(&ranks(count).backend(backend), check)
            .unwrap_or_else(|failure| panic!("{count} ranks, {backend:?}: {failure}"))
    };
    succeed_on_hosts("aba", || launch(&isotrain_testkit::launcher(1), check).unwrap());
    [1, 2, 3].into_iter().for_each(|count| run(count, Backend::Auto));
    run(3, Backend::Shm);
    run(2, Backend::Gloo);
    if test_device() == "cuda" {
        run(1, Backend::Nccl);
    }
}

#[test]
fn a_mismatch_is_named_before_the_back_end_could_hang_on_it() {
    let failure = launch(&ranks(2), |group, choice| {
        let device = choice.for_rank(&group)?;
        device.make_current()?;
        group.connect(device)?;
        let mut values = device.zeros(&[4 + group.rank() as i64], Kind::Float)?;
        Ok(group.all_reduce(&mut values, ReduceOp::Sum)?)
    });
    let message = failure.unwrap_err().to_string();
    assert!(
        message.contains("rank 0 called all_reduce(4 × f32")
            && message.contains("rank 1 called all_reduce(5 × f32"),
        "{message}"
    );
}

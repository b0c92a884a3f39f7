//! Every collective, on real processes and on every transport, against a plain computation of the same thing.

use std::fmt::Debug;

use half::{bf16, f16};
use isotrain_comm::{Backend, DType, Element, Error, Group, ReduceOp, Result, TreeStack};
use isotrain_testkit::{launcher, on_hosts, succeed_on_hosts};
use isotrain_torch::C10d;

/// Around the sizes at which the transport changes method, and several pieces with a ragged end.
const LENGTHS: [usize; 6] = [0, 1, 1000, 8193, 65_536, 150_001];

fn on_each_world(work: fn(Group) -> Result<()>) {
    let run = |nproc, backend| {
        let outcome = launcher(nproc).network(&C10d).backend(backend).run(work);
        outcome.unwrap_or_else(|failure| panic!("{nproc} ranks, {backend:?}: {failure}"));
    };
    for hosts in ["aabb", "ababc", "abbb"] {
        succeed_on_hosts(hosts, || run(1, Backend::Auto));
    }
    [1, 2, 3, 8].into_iter().for_each(|nproc| run(nproc, Backend::Auto));
    run(3, Backend::Gloo);
}

/// Of mixed signs and sizes, so that another order of addition gives other bits.
fn number(owner: usize, index: usize) -> f64 {
    let mixed = ((owner as u64 + 1) << 32 | index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    ((mixed >> 40) as f64 / 8e6 - 1.0) * f64::from(1 << ((mixed >> 20) % 8))
}

fn tree<T: Copy>(values: &[T], op: fn(T, T) -> T) -> T {
    let Some(split) = (0..).map(|power| 1 << power).take_while(|&n| n < values.len()).last() else {
        return values[0];
    };
    op(tree(&values[..split], op), tree(&values[split..], op))
}

struct Arithmetic<T> {
    from: fn(f64) -> T,
    add: fn(T, T) -> T,
    divide: Option<fn(T, usize) -> T>,
}

fn check_type<T: Element + PartialOrd + Debug>(group: &Group, math: Arithmetic<T>) -> Result<()> {
    let (rank, ranks) = (group.rank(), group.world_size());
    for length in LENGTHS {
        let all: Vec<Vec<T>> = (0..ranks)
            .map(|owner| (0..length).map(|index| (math.from)(number(owner, index))).collect())
            .collect();
        let same = |actual: &[T], expected: &[T], what: &str| {
            assert!(actual == expected, "{what} of {length} × {}", T::DTYPE);
        };

        let mut values = all[rank].clone();
        group.broadcast(&mut values, ranks - 1)?;
        same(&values, &all[ranks - 1], "broadcast");
        same(&group.all_gather(&all[rank])?, &all.concat(), "all_gather");

        let reduce = |op: fn(T, T) -> T| -> Vec<T> {
            let mut column = vec![T::default(); ranks];
            let reduce_at = |index: usize| {
                column.iter_mut().zip(&all).for_each(|(value, row)| *value = row[index]);
                tree(&column, op)
            };
            (0..length).map(reduce_at).collect()
        };
        let sums = reduce(math.add);
        let means = math.divide.map(|divide| sums.iter().map(|&sum| divide(sum, ranks)).collect());
        for (op, expected) in [
            (ReduceOp::Sum, Some(sums)),
            (ReduceOp::Mean, means),
            (ReduceOp::Min, Some(reduce(|a, b| if a < b { a } else { b }))),
            (ReduceOp::Max, Some(reduce(|a, b| if a > b { a } else { b }))),
        ] {
            let mut values = all[rank].clone();
            let outcome = group.all_reduce(&mut values, op);
            let Some(expected) = expected else {
                assert!(matches!(outcome, Err(Error::MeanOf(_))));
                continue;
            };
            outcome?;
            same(&values, &expected, &format!("all_reduce({op})"));
            let share = length / ranks;
            let scattered = group.reduce_scatter(&all[rank][..share * ranks], op)?;
            same(&scattered, &expected[rank * share..][..share], &format!("reduce_scatter({op})"));
        }
    }
    Ok(())
}

#[test]
fn floats_reduce_in_the_order_of_the_tree() {
    on_each_world(|group| {
        let divide: fn(f32, usize) -> f32 = |sum, n| sum / n as f32;
        check_type(
            &group,
            Arithmetic { from: |x| x as f32, add: |a, b| a + b, divide: Some(divide) },
        )?;
        check_type(
            &group,
            Arithmetic { from: |x| x, add: |a, b| a + b, divide: Some(|sum, n| sum / n as f64) },
        )
    });
}

#[test]
fn half_floats_round_at_every_node() {
    on_each_world(|group| {
        let divide: fn(f16, usize) -> f16 = |sum, n| sum / f16::from_f32(n as f32);
        check_type(
            &group,
            Arithmetic { from: f16::from_f64, add: |a, b| a + b, divide: Some(divide) },
        )?;
        let divide: fn(bf16, usize) -> bf16 = |sum, n| sum / bf16::from_f32(n as f32);
        check_type(
            &group,
            Arithmetic { from: bf16::from_f64, add: |a, b| a + b, divide: Some(divide) },
        )
    });
}

#[test]
fn integers_wrap_and_booleans_are_logical() {
    on_each_world(|group| {
        check_type(
            &group,
            Arithmetic { from: |x| (x * 5e16) as i64, add: i64::wrapping_add, divide: None },
        )?;
        check_type(
            &group,
            Arithmetic { from: |x| (x * 1e7) as i32, add: i32::wrapping_add, divide: None },
        )?;
        check_type(
            &group,
            Arithmetic { from: |x| x.abs() as u8, add: u8::wrapping_add, divide: None },
        )?;
        check_type(&group, Arithmetic { from: |x| x > 0.5, add: |a, b| a | b, divide: None })
    });
}

#[test]
fn nan_wins_min_and_max_from_any_rank() {
    on_each_world(|group| {
        for op in [ReduceOp::Min, ReduceOp::Max] {
            let mut values = vec![1.0_f32; group.world_size()];
            values[group.rank()] = f32::NAN;
            group.all_reduce(&mut values, op)?;
            assert!(values.iter().all(|value| value.is_nan()), "{op}: {values:?}");
        }
        Ok(())
    });
}

#[test]
fn bytes_of_any_lengths_are_gathered() {
    on_each_world(|group| {
        let bytes_of = |rank: usize| -> Vec<u8> {
            (0..[700_000, 0, 3, 262_144][rank % 4])
                .map(|index| (index % 251 + rank) as u8)
                .collect()
        };
        let expected: Vec<_> = (0..group.world_size()).map(bytes_of).collect();
        assert!(group.all_gather_bytes(&expected[group.rank()])? == expected);
        let root = group.world_size() / 2;
        let gathered = group.gather_bytes(&expected[group.rank()], root)?;
        assert!(gathered == (group.rank() == root).then_some(expected));
        let is_here = |rank: &usize| group.host_names()[*rank] == group.host_names()[group.rank()];
        assert_eq!(group.local_ranks(), Vec::from_iter((0..group.world_size()).filter(is_here)));
        assert_eq!(group.local_ranks()[group.local_rank()], group.rank());
        Ok(())
    });
}

#[test]
fn a_sum_over_shards_has_the_same_bits_on_any_rank_count() {
    on_each_world(|group| {
        for (count, length) in [(8, 100), (13, 100), (11, 5000), (13, 150_001), (47, 70_000)] {
            let shard = |shard: usize| (0..length).map(move |index| number(shard, index) as f32);
            let mut stack = TreeStack::new(count);
            for index in group.shards(count)?.local() {
                stack.push(index..index + 1, shard(index).collect(), |left: Vec<f32>, right| {
                    left.iter().zip(right).map(|(a, b)| a + b).collect()
                });
            }
            let mut sums: Vec<_> = stack.into_subtrees().map(|(_, sum)| sum).collect();
            let mut partials: Vec<_> =
                sums.iter_mut().map(|sum| bytemuck::cast_slice_mut(sum)).collect();
            group.sum_shards(count, DType::F32, &mut partials, 3.0)?;

            for (index, &actual) in sums[0].iter().enumerate() {
                let column: Vec<_> = (0..count).map(|shard| number(shard, index) as f32).collect();
                assert_eq!(actual, tree(&column, |a, b| a + b) / 3.0, "{count} shards, at {index}");
            }
        }
        let mut values = vec![group.rank() as f64; 10_000];
        group.sum_natively(
            DType::F64,
            bytemuck::cast_slice_mut(&mut values),
            group.world_size() as f64,
        )?;
        assert!(values.iter().all(|&mean| mean == (group.world_size() - 1) as f64 / 2.0));
        Ok(())
    });
}

#[test]
fn a_barrier_holds_every_rank_until_the_last_arrives() {
    let folder = tempfile::tempdir().unwrap();
    let work = |group: Group| -> Result<()> {
        let folder = std::path::PathBuf::from(std::env::var_os("FOLDER").unwrap());
        std::thread::sleep(std::time::Duration::from_millis(100 * group.rank() as u64));
        std::fs::write(folder.join(group.rank().to_string()), "").unwrap();
        group.barrier()?;
        assert_eq!(folder.read_dir().unwrap().count(), 3);
        Ok(())
    };
    launcher(3).env("FOLDER", folder.path()).run(work).unwrap();
}

#[test]
fn eight_ranks_keep_step_through_many_rounds() {
    let work = |group: Group| -> Result<()> {
        for round in 0..20_000_i64 {
            let mut values = [round + group.rank() as i64];
            group.all_reduce(&mut values, ReduceOp::Sum)?;
            assert_eq!(values, [8 * round + 28]);
        }
        Ok(())
    };
    launcher(8).run(work).unwrap();
}

#[test]
fn wrong_arguments_leave_the_group_working() {
    let work = |group: Group| -> Result<()> {
        let error = group.broadcast(&mut [0_u8], 2).unwrap_err();
        assert_eq!(error.to_string(), "there is no rank 2 among 2");
        let error = group.reduce_scatter(&[0_i32; 3], ReduceOp::Sum).unwrap_err();
        assert_eq!(error.to_string(), "3 × i32 is not 2 equal shares of 1 × i32");
        assert!(group.all_reduce_raw(DType::F32, &mut [0; 3], ReduceOp::Sum).is_err());
        assert!(group.shards(1).unwrap_err().to_string().contains("--nproc 1"));
        group.barrier()
    };
    launcher(2).run(work).unwrap();
}

/// What the hosts print when rank 3 does `fault` while the others sum. Each must print the same.
fn message_across_hosts(timeout: u64, fault: fn(&Group) -> Result<()>) -> String {
    let work = |group: Group| match group.rank() {
        3 => fault(&group),
        _ => group.all_reduce(&mut [0.0_f32; 4], ReduceOp::Sum),
    };
    let launcher = launcher(1).network(&C10d).timeout(std::time::Duration::from_secs(timeout));
    let outputs = on_hosts("abab", || launcher.run(work).unwrap());
    assert!(outputs.iter().all(|output| !output.status.success()), "{outputs:?}");
    let printed =
        Vec::from_iter(outputs.iter().map(|output| String::from_utf8_lossy(&output.stderr)));
    assert_eq!(printed[1..], [&*printed[0], "", ""]);
    printed[0].trim_end().into()
}

#[test]
fn a_mismatch_across_hosts_is_told_once_a_host() {
    assert_eq!(
        message_across_hosts(600, |group| group.broadcast(&mut [0_u8; 9000], 3)),
        "error: the ranks disagree at collective 2: ranks 0, 1, 2 called all_reduce(4 × f32, sum); rank 3 called broadcast(9000 × u8, from rank 3)"
    );
}

#[test]
fn a_rank_that_leaves_early_is_named_across_hosts() {
    assert!(message_across_hosts(600, |_| Ok(())).ends_with("rank 3 called the end of its work"));
}

#[test]
fn a_panic_names_its_rank_and_host() {
    let message = message_across_hosts(600, |_| panic!("out of cheese"));
    assert!(
        message.starts_with("error: rank 3 on b: panicked at")
            && message.ends_with("out of cheese"),
        "{message}"
    );
}

#[test]
fn a_crash_names_its_rank_and_host() {
    assert_eq!(
        message_across_hosts(600, |_| std::process::abort()),
        "error: rank 3 on b was killed, or crashed"
    );
}

#[test]
fn a_stuck_rank_is_named_and_not_the_leader_that_waits_for_it() {
    let message = message_across_hosts(10, |_| {
        loop {
            std::thread::park();
        }
    });
    assert_eq!(
        message,
        "error: rank 3 on b did not reach all_reduce(4 × f32, sum) within 10s: stopped or stuck"
    );
}

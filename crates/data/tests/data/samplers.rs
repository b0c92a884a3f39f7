//! The group and the balanced sampler, and samples that are skipped.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex};

use isotrain_comm::Shards;
use isotrain_data::{Dataset, Error, Loader, LoaderOptions, OnError, Result, SampleKey};
use isotrain_testkit::repository;
use proptest::prelude::*;

use crate::common::{json_lines, seeded, stream};

/// A sample is its number.
#[derive(Clone, Default)]
struct Numbers {
    strata: Vec<u32>,
    has_groups: bool,
    broken: BTreeSet<usize>,
    read: Arc<Mutex<Vec<usize>>>,
}

impl Numbers {
    fn in_classes(sizes: &[usize]) -> Self {
        let strata = (0..).zip(sizes).flat_map(|(stratum, &size)| vec![stratum; size]).collect();
        Self { strata, ..Self::default() }
    }

    fn in_groups(sizes: &[usize]) -> Self {
        Self { has_groups: true, ..Self::in_classes(sizes) }
    }
}

impl Dataset for Numbers {
    type Sample = usize;
    type Batch = Vec<usize>;

    fn len(&self) -> usize {
        self.strata.len()
    }

    fn sample(&self, key: &SampleKey) -> Result<usize> {
        self.read.lock().unwrap().push(key.index);
        match self.broken.contains(&key.index) {
            true => Err(Error::unreadable(format!("{}.jpg", key.index), "cut short")),
            false => Ok(key.index),
        }
    }

    fn collate(&self, samples: Vec<usize>) -> Result<Vec<usize>> {
        Ok(samples)
    }

    fn groups(&self) -> Option<Vec<u32>> {
        self.has_groups.then(|| self.strata.clone())
    }

    fn classes(&self) -> Option<Vec<u32>> {
        Some(self.strata.clone())
    }
}

fn epoch(loader: &Loader<Vec<usize>>, shards: usize, epoch: u64) -> Vec<Vec<usize>> {
    let steps = epoch * loader.steps_per_epoch()..(epoch + 1) * loader.steps_per_epoch();
    stream(loader, shards, 1, steps).into_iter().flatten().map(|(_, batch)| batch).collect()
}

fn counts(batches: &[Vec<usize>], samples: usize) -> Vec<usize> {
    let mut counts = vec![0; samples];
    batches.iter().flatten().for_each(|&index| counts[index] += 1);
    counts
}

fn spread(counts: &[usize]) -> usize {
    counts.iter().max().unwrap_or(&0) - counts.iter().min().unwrap_or(&0)
}

#[test]
fn the_group_samplers_lengths_are_the_expected_ones() {
    for case in json_lines(repository("tests/expected/group-sampler.jsonl")) {
        let number = |key: &str| case[key].as_u64().unwrap() as usize;
        let sizes: Vec<usize> = serde_json::from_value(case["group_sizes"].clone()).unwrap();
        let options = LoaderOptions::per_shard(number("samples_per_shard"), number("shards"), 0);
        let loader = Loader::new(Numbers::in_groups(&sizes), options.workers(0)).unwrap();
        let steps = stream(&loader, number("shards"), 1, 0..loader.steps_per_epoch());
        let of_shard = |shard: usize| steps.iter().map(|step| step[shard].1.len()).sum::<usize>();
        let lengths: Vec<_> = (0..number("shards")).map(of_shard).collect();
        assert!(
            lengths.iter().all(|&length| length == number("epoch_samples_per_shard")),
            "{case}"
        );
        assert_eq!(lengths.iter().sum::<usize>(), number("epoch_samples"), "{case}");
    }
}

#[test]
fn a_group_of_3_fills_4_shards_of_2() {
    let loader = Loader::new(Numbers::in_groups(&[3]), LoaderOptions::per_shard(2, 4, 0)).unwrap();
    let mut seen = counts(&epoch(&loader, 4, 0), 3);
    seen.sort();
    assert_eq!(seen, [2, 3, 3]);
}

#[test]
fn group_orders_differ_by_seed_and_epoch_and_mix_groups_across_shards() {
    let order = |seed, number| {
        let options = LoaderOptions::per_shard(2, 2, seed);
        epoch(&Loader::new(Numbers::in_groups(&[40, 40]), options).unwrap(), 2, number)
    };
    let orders = [order(0, 0), order(0, 1), order(1, 0)];
    assert_eq!(HashSet::from(orders.clone()).len(), 3);
    assert!(orders[0].chunks(2).any(|step| (step[0][0] < 40) != (step[1][0] < 40)));
}

#[test]
fn options_that_cannot_be_met_are_errors() {
    let loader = Loader::new(Numbers::in_groups(&[9]), LoaderOptions::training(5, 0)).unwrap();
    let error = loader.epoch(Shards::new(2, 0, 1).unwrap(), 0).next().unwrap().unwrap_err();
    assert!(error.to_string().ends_with("a batch of 5 does not divide into 2"), "{error}");
    let balanced = LoaderOptions::training(2, 0).balanced(true);
    assert!(Loader::new(Numbers::in_groups(&[9]), balanced).is_err());
    assert!(Loader::new(Numbers::in_groups(&[]), LoaderOptions::training(2, 0)).is_err());
    assert!(Loader::new(Numbers::in_groups(&[9]), LoaderOptions::training(usize::MAX, 0)).is_err());
}

#[test]
fn a_late_step_reads_nothing_that_came_before() {
    let dataset = Numbers::in_groups(&[50, 30]);
    let loader = Loader::new(dataset.clone(), LoaderOptions::per_shard(3, 1, 0)).unwrap();
    let step = stream(&loader, 1, 1, 1_000_003..1_000_004);
    assert_eq!(step[0][0].1, *dataset.read.lock().unwrap());
}

#[test]
fn an_unreadable_sample_stops_the_step_unless_others_can_stand_in() {
    let dataset = Numbers { broken: [0, 1].into(), ..Numbers::in_groups(&[2, 2]) };
    let first_error = |on_error| {
        let loader = Loader::new(dataset.clone(), LoaderOptions::training(2, 0).on_error(on_error));
        let mut steps = loader.unwrap().epoch(Shards::new(1, 0, 1).unwrap(), 0);
        steps.find_map(Result::err).unwrap().to_string()
    };
    assert!(first_error(OnError::Stop).ends_with(".jpg: cut short"));
    assert!(
        first_error(OnError::Skip).ends_with("100 samples drawn in its place are unreadable too")
    );
}

fn sizes() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(0..25_usize, 1..5)
        .prop_filter("empty", |sizes| sizes.iter().any(|&n| n > 0))
}

fn shards_and_ranks() -> impl Strategy<Value = (usize, usize)> {
    (1..6_usize).prop_flat_map(|shards| (Just(shards), 1..=shards))
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn no_shard_mixes_groups_and_nothing_is_lost(sizes in sizes(), each in 1..5_usize, shards in 1..6_usize, seed: u64) {
        let dataset = Numbers::in_groups(&sizes);
        let loader = Loader::new(dataset.clone(), LoaderOptions::per_shard(each, shards, seed))?;
        let batches = epoch(&loader, shards, seed % 5);
        for batch in &batches {
            prop_assert_eq!(batch.len(), each);
            prop_assert!(batch.iter().all(|&index| dataset.strata[index] == dataset.strata[batch[0]]));
        }
        let mut rest = &counts(&batches, dataset.len())[..];
        for size in sizes {
            let group = rest.split_off(..size).unwrap();
            prop_assert!(!group.contains(&0) && spread(group) <= 1);
            prop_assert_eq!(group.iter().sum::<usize>(), size.next_multiple_of(each * shards));
        }
    }

    #[test]
    fn a_balanced_epoch_gives_each_class_an_equal_share(sizes in sizes(), seed: u64) {
        let dataset = Numbers::in_classes(&sizes);
        let options = LoaderOptions::training(4, seed).balanced(true).drop_last(false);
        let seen = counts(&epoch(&Loader::new(dataset.clone(), options)?, 2, 1), dataset.len());
        let mut rest = &seen[..];
        let classes: Vec<_> = sizes.iter().filter(|&&n| n > 0).map(|&n| rest.split_off(..n).unwrap()).collect();
        let shares: Vec<usize> = classes.iter().map(|class| class.iter().sum()).collect();
        prop_assert_eq!(shares.iter().sum::<usize>(), dataset.len());
        prop_assert!(spread(&shares) <= 1 && classes.iter().all(|class| spread(class) <= 1));
    }

    #[test]
    fn every_sampler_gives_one_stream_even_as_it_skips(
        sampler in 0..4,
        broken in prop::collection::btree_set(0..30_usize, 0..6),
        (shards, ranks) in shards_and_ranks(),
        workers in 1..4_usize,
        start in 0..9_u64,
        seed: u64,
    ) {
        let dataset = Numbers { has_groups: sampler == 2, broken: broken.clone(), ..Numbers::in_classes(&[18, 12]) };
        let options = LoaderOptions::per_shard(2, shards, seed).shuffle(sampler > 0).balanced(sampler == 3);
        let run = |dataset: Numbers, workers, ranks, start| {
            let loader = Loader::new(dataset, options.on_error(OnError::Skip).workers(workers)).unwrap();
            stream(&loader, shards, ranks, start..9)
        };
        let plain = run(dataset.clone(), 0, 1, 0);
        prop_assert_eq!(&plain[start as usize..], run(dataset.clone(), workers, ranks, start));

        let sound = run(Numbers { broken: BTreeSet::new(), ..dataset.clone() }, 0, 1, 0);
        let flat = |steps: Vec<Vec<(usize, Vec<usize>)>>| Vec::from_iter(steps.into_iter().flatten().flat_map(|(_, batch)| batch));
        let (plain, sound) = (flat(plain), flat(sound));
        prop_assert_eq!(plain.len(), sound.len());
        for (got, wanted) in plain.into_iter().zip(sound) {
            prop_assert!(!broken.contains(&got) && (got == wanted || broken.contains(&wanted)));
            prop_assert!(sampler < 2 || dataset.strata[got] == dataset.strata[wanted]);
        }
    }

    #[test]
    fn validation_leaves_out_and_lists_exactly_the_unreadable(
        broken in prop::collection::btree_set(0..20_usize, 0..20),
        shards in 1..6_usize,
    ) {
        let dataset = Numbers { broken: broken.clone(), ..Numbers::in_groups(&[11, 9]) };
        let loader = Loader::new(dataset, LoaderOptions::validation(6).on_error(OnError::Skip))?;
        let (mut steps, mut seen, mut listed) = (loader.epoch(Shards::new(shards, 0, 1)?, 0), Vec::new(), Vec::new());
        while let Some(step) = steps.next() {
            for batch in step? {
                prop_assert!(!batch.data.is_empty() && batch.data == batch.indices);
                seen.extend(batch.data);
            }
            listed.extend(steps.unreadable().iter().map(|sample| sample.index));
        }
        prop_assert!(seen.into_iter().eq((0..20).filter(|index| !broken.contains(index))));
        prop_assert!(listed.into_iter().eq(broken));
    }
}

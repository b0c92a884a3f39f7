//! What the loader yields depends on the seed and the step, and on nothing about the job.

use isotrain_comm::Shards;
use isotrain_data::{Dataset, Error, Loader, LoaderOptions, OnError, Result, SampleKey};
use proptest::prelude::*;

use crate::common::{seeded, stream};

/// A sample is its number, and a draw from its generator.
struct Draws(usize);

type Sample = (usize, usize);

impl Dataset for Draws {
    type Sample = Sample;
    type Batch = Vec<Sample>;

    fn len(&self) -> usize {
        self.0
    }

    fn sample(&self, key: &SampleKey) -> Result<Sample> {
        Ok((key.index, key.rng().below(1 << 30)))
    }

    fn collate(&self, samples: Vec<Sample>) -> Result<Vec<Sample>> {
        Ok(samples)
    }
}

fn samples(steps: &[Vec<(usize, Vec<Sample>)>]) -> Vec<Sample> {
    steps.iter().flatten().flat_map(|(_, samples)| samples.clone()).collect()
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn ranks_workers_and_the_starting_step_change_nothing(
        (size, batch) in (1..80_usize).prop_flat_map(|size| (Just(size), 1..=size)),
        (shards, ranks) in (1..9_usize).prop_flat_map(|shards| (Just(shards), 1..=shards)),
        workers in 1..4_usize,
        start in 0..12_u64,
        seed: u64,
    ) {
        let options = LoaderOptions::training(batch, seed);
        let plain = stream(&Loader::new(Draws(size), options.workers(0))?, shards, 1, 0..12);
        let spread = stream(&Loader::new(Draws(size), options.workers(workers))?, shards, ranks, start..12);
        prop_assert_eq!(&plain[start as usize..], spread);
    }

    #[test]
    fn validation_sees_each_sample_once_in_order(size in 1..80_usize, batch in 1..100_usize, shards in 1..9_usize) {
        let loader = Loader::new(Draws(size), LoaderOptions::validation(batch))?;
        let steps = stream(&loader, shards, shards, 0..loader.steps_per_epoch());
        prop_assert!(steps.iter().flatten().all(|(_, samples)| !samples.is_empty()));
        prop_assert!(samples(&steps).iter().map(|sample| sample.0).eq(0..size));
    }
}

#[test]
fn the_first_shards_take_the_remainder_and_the_short_batch_is_dropped() {
    let loader = Loader::new(Draws(25), LoaderOptions::training(10, 0)).unwrap();
    assert_eq!(loader.steps_per_epoch(), 2);
    let steps = stream(&loader, 4, 3, 0..2);
    assert_eq!(steps[1].iter().map(|(_, samples)| samples.len()).collect::<Vec<_>>(), [3, 3, 2, 2]);
    let distinct: std::collections::HashSet<_> =
        samples(&steps).iter().map(|sample| sample.0).collect();
    assert_eq!(distinct.len(), 20);
}

#[test]
fn each_seed_and_epoch_has_its_own_order_and_draws() {
    let epoch = |seed, epoch| -> (Vec<_>, Vec<_>) {
        let loader = Loader::new(Draws(50), LoaderOptions::training(50, seed)).unwrap();
        samples(&stream(&loader, 1, 1, epoch..epoch + 1)).into_iter().unzip()
    };
    let epochs = [epoch(0, 0), epoch(0, 1), epoch(1, 0), epoch(1 << 32, 0)];
    for (index, first) in epochs.iter().enumerate() {
        assert!(epochs[..index].iter().all(|other| other.0 != first.0 && other.1 != first.1));
    }
}

#[test]
fn too_little_data_is_an_error() {
    let error = Loader::new(Draws(7), LoaderOptions::training(8, 0)).err().unwrap();
    assert_eq!(error.to_string(), "the data set has 7 samples, fewer than one batch of 8");
    assert!(Loader::new(Draws(7), LoaderOptions::validation(0)).is_err());
}

#[test]
fn errors_and_panics_on_a_worker_arrive_at_their_step() {
    let dataset = Draws(4).map(|batch| match batch[0].0 {
        1 => Err(Error::other("unreadable")),
        2 => panic!("a bug"),
        index => Ok(index),
    });
    let loader = Loader::new(dataset, LoaderOptions::validation(1).workers(2)).unwrap();
    let steps = loader.epoch(Shards::new(1, 0, 1).unwrap(), 0);
    let steps: Vec<_> = steps
        .map(|step| step.map(|batch| batch[0].data).map_err(|error| error.to_string()))
        .collect();
    let panicked = steps[2].clone().unwrap_err();
    assert!(
        panicked.starts_with("on samples [2], the data set panicked at")
            && panicked.contains(": a bug")
    );
    assert_eq!(steps, [Ok(0), Err("unreadable".into()), Err(panicked), Ok(3)]);
}

#[test]
fn a_stuck_worker_does_not_hold_up_the_caller() {
    let stuck = Draws(2).map(|batch| {
        if batch[0].0 == 1 {
            loop {
                std::thread::park();
            }
        }
        Ok(())
    });
    let loader = Loader::new(stuck, LoaderOptions::validation(1).workers(2)).unwrap();
    assert!(loader.epoch(Shards::new(1, 0, 1).unwrap(), 0).next().unwrap().is_ok());
}

#[test]
fn a_shard_that_can_read_nothing_gets_a_stand_in_if_all_must_run() {
    struct ReadableFrom(usize);
    impl Dataset for ReadableFrom {
        type Sample = usize;
        type Batch = Vec<usize>;

        fn len(&self) -> usize {
            2
        }

        fn sample(&self, key: &SampleKey) -> Result<usize> {
            (key.index >= self.0).then_some(key.index).ok_or(Error::unreadable("file", "cut"))
        }

        fn collate(&self, samples: Vec<usize>) -> Result<Vec<usize>> {
            Ok(samples)
        }
    }
    let step = |readable| {
        let options = LoaderOptions::validation(3).on_error(OnError::Skip);
        let loader = Loader::new(ReadableFrom(readable), options).unwrap();
        let mut steps = loader.epoch(Shards::new(3, 0, 1).unwrap(), 0).fill_empty_shards(true);
        let batches = steps.next().unwrap().map_err(|error| error.to_string())?;
        let parts = batches.into_iter().map(|batch| (batch.shard, batch.indices, batch.data));
        Ok((Vec::from_iter(parts), steps.unreadable().len()))
    };
    let parts = vec![(0, vec![], vec![1]), (1, vec![1], vec![1]), (2, vec![], vec![1])];
    assert_eq!(step(1), Ok((parts, 1)));
    assert_eq!(step(2), Err("no validation sample can be read".to_owned()));
}

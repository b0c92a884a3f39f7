//! The order of an epoch's samples.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64;

use crate::permutation::Permutation;
use crate::rng::Purpose;
use crate::{Dataset, Error, LoaderOptions, Result, Rng};

/// The group sampler pads to whole batches, so their size alone could ask for any memory.
const LARGEST_GROUPED_BATCH: usize = 1 << 24;

pub(crate) struct Sampler {
    pub samples: usize,
    pub options: LoaderOptions,
    kind: Kind,
}

enum Kind {
    InOrder,
    Shuffled,
    Grouped(Strata),
    Balanced(Strata),
}

/// The sample at each position of an epoch.
pub(crate) enum EpochOrder {
    InOrder,
    Listed(Vec<usize>),
    Permuted(Permutation),
}

impl EpochOrder {
    pub fn at(&self, position: usize) -> usize {
        match self {
            Self::InOrder => position,
            Self::Listed(order) => order[position],
            Self::Permuted(order) => order.at(position),
        }
    }
}

/// Which sampler a loader uses, for a run's identity.
#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    InOrder,
    Shuffled,
    Permuted,
    Grouped { groups_hash: u64 },
    Balanced { classes_hash: u64 },
}

/// The samples by group or by class.
struct Strata {
    of_sample: Vec<u32>,
    members: BTreeMap<u32, Vec<usize>>,
}

impl Strata {
    fn new(of_sample: Vec<u32>, samples: usize, what: &str) -> Result<Self> {
        if of_sample.len() != samples {
            let given = of_sample.len();
            return Err(Error::other(format!(
                "the data set has {samples} samples, but {what} for {given}"
            )));
        }
        let mut members = BTreeMap::<_, Vec<_>>::new();
        for (index, &stratum) in of_sample.iter().enumerate() {
            members.entry(stratum).or_default().push(index);
        }
        Ok(Self { of_sample, members })
    }
}

/// Appends `count` of `members` in a random order, repeating none before all have come.
fn draw(members: &[usize], count: usize, rng: &mut Rng, order: &mut Vec<usize>) {
    let (mut members, end) = (members.to_vec(), order.len() + count);
    while order.len() < end {
        rng.shuffle(&mut members);
        order.extend(members.iter().take(end - order.len()));
    }
}

impl Sampler {
    pub fn choose(dataset: &impl Dataset, options: LoaderOptions) -> Result<Self> {
        let (samples, batch_size) = (dataset.len(), options.batch_size);
        if batch_size == 0 {
            return Err(Error::other("the batch size must be at least 1"));
        }
        let groups = options.shuffle.then(|| dataset.groups()).flatten();
        let kind = match (options.shuffle, options.balanced, groups) {
            (false, false, _) => Kind::InOrder,
            (true, false, None) => Kind::Shuffled,
            (true, false, Some(_)) if batch_size > LARGEST_GROUPED_BATCH => {
                return Err(Error::TooFewSamples { samples, batch_size });
            }
            (true, false, Some(groups)) => Kind::Grouped(Strata::new(groups, samples, "groups")?),
            (true, true, None) => {
                let none = || Error::other("class-balanced sampling needs data with classes");
                Kind::Balanced(Strata::new(
                    dataset.classes().ok_or_else(none)?,
                    samples,
                    "classes",
                )?)
            }
            (_, true, _) => {
                return Err(Error::other(
                    "class-balanced sampling needs shuffling, and a data set without groups",
                ));
            }
        };
        let sampler = Self { samples, options, kind };
        match sampler.steps_per_epoch() {
            0 => Err(Error::TooFewSamples { samples, batch_size }),
            _ => Ok(sampler),
        }
    }

    /// The length of an epoch's order.
    pub fn positions(&self) -> usize {
        match &self.kind {
            Kind::Grouped(groups) => groups.members.values().map(|group| self.padded(group)).sum(),
            _ => self.samples,
        }
    }

    fn padded(&self, group: &[usize]) -> usize {
        group.len().next_multiple_of(self.options.batch_size)
    }

    pub fn steps_per_epoch(&self) -> u64 {
        match self.options.drop_last {
            true => (self.positions() / self.options.batch_size) as u64,
            false => self.positions().div_ceil(self.options.batch_size) as u64,
        }
    }

    pub fn check_cut(&self, shards: usize) -> Result<()> {
        let batch_size = self.options.batch_size;
        match self.kind {
            Kind::Grouped(_) if !batch_size.is_multiple_of(shards) => Err(Error::other(format!(
                "the group sampler needs equal shards, and a batch of {batch_size} does not divide into {shards}"
            ))),
            _ => Ok(()),
        }
    }

    pub fn order(&self, epoch: u64, shards: usize) -> EpochOrder {
        let mut rng = Rng::keyed(Purpose::Order, self.options.seed, epoch, 0);
        let mut order = Vec::new();
        match &self.kind {
            Kind::InOrder => return EpochOrder::InOrder,
            Kind::Shuffled if self.options.permutes => {
                return EpochOrder::Permuted(Permutation::new(self.samples, &mut rng));
            }
            Kind::Shuffled => order.extend(0..self.samples),
            Kind::Grouped(groups) => {
                for group in groups.members.values() {
                    draw(group, self.padded(group), &mut rng, &mut order);
                }
                let mut batches: Vec<_> = order.chunks(self.options.batch_size / shards).collect();
                rng.shuffle(&mut batches);
                return EpochOrder::Listed(batches.concat());
            }
            Kind::Balanced(classes) => {
                // Shuffled, so that the remainder goes to other classes each epoch.
                let mut classes: Vec<_> = classes.members.values().collect();
                rng.shuffle(&mut classes);
                for (turn, class) in classes.iter().enumerate() {
                    let share = isotrain_comm::even_cut(self.samples, classes.len(), turn).len();
                    draw(class, share, &mut rng, &mut order);
                }
            }
        }
        rng.shuffle(&mut order);
        EpochOrder::Listed(order)
    }

    /// A sample to stand in for an unreadable one: of its group or class, where those count.
    ///
    /// With `any_class` a class's own samples have been given up on. Groups must never be mixed.
    pub fn substitute(&self, index: usize, any_class: bool, rng: &mut Rng) -> usize {
        match &self.kind {
            Kind::Balanced(_) if any_class => rng.below(self.samples),
            Kind::InOrder | Kind::Shuffled => rng.below(self.samples),
            Kind::Grouped(strata) | Kind::Balanced(strata) => {
                let members = &strata.members[&strata.of_sample[index]];
                members[rng.below(members.len())]
            }
        }
    }

    pub fn kind_of_order(&self) -> Order {
        let hash = |strata: &Strata| xxh3_64(bytemuck::cast_slice(&strata.of_sample));
        match &self.kind {
            Kind::InOrder => Order::InOrder,
            Kind::Shuffled if self.options.permutes => Order::Permuted,
            Kind::Shuffled => Order::Shuffled,
            Kind::Grouped(groups) => Order::Grouped { groups_hash: hash(groups) },
            Kind::Balanced(classes) => Order::Balanced { classes_hash: hash(classes) },
        }
    }
}

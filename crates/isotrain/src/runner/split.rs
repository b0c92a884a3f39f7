//! An optimizer whose state and work are split over the ranks (ZeRO-1).

use isotrain_core::agreement::{Description, agree, exchange, gather_parts};

use super::Update;
use crate::parallel::{PendingDigest, Replica};
use crate::tensor_bytes::{decode_tensors, encode_tensors};
use crate::{Error, NamedTensors, ProcessGroup, Result};

impl Update {
    /// Lets go of the state of the parameters that `replica` has just given to other ranks.
    pub(super) fn split(&mut self, replica: &Replica) -> Result<()> {
        let Some(state) = self.optimizer.own_state() else {
            return Err(Error::Setting(format!(
                "split_optimizer is for isotrain's Sgd and Adam, and phase `{}` has another optimizer",
                self.phase.name
            )));
        };
        self.optimizer.load_state(&replica.parameters, &state?)
    }

    /// The owners' weights would hide what a hook has done on some ranks alone.
    pub(super) fn compare_ranks(&self, replica: &Replica) -> Result<()> {
        let (group, weights) = (replica.group.host(), &replica.parameters.flat.values);
        let mut digest = PendingDigest::default();
        for bucket in 0..weights.layout().buckets.len() {
            digest.add(&weights.bucket(bucket)?)?;
        }
        let settings = [("lr", self.optimizer.lr()), ("momentum", self.optimizer.momentum())];
        let settings = settings.map(|(name, value)| (name.into(), value.to_string()));
        let own = (digest.read()?, Description::from(settings));
        if exchange(group, &own)?.iter().any(|other| *other != own) {
            replica.check_ranks_are_equal()?;
            agree(group, "optimizers", &own.1)?;
        }
        Ok(())
    }

    /// Gives rank 0 the optimizer's whole state. Every rank must call it.
    pub(super) fn gather_state(&self, replica: &Replica) -> Result<NamedTensors> {
        match replica.parameters.split.as_ref().and_then(|_| self.optimizer.own_state()) {
            Some(own) => gather(&replica.group, own?),
            None if replica.group.is_master() => self.optimizer.state(),
            None => Ok(NamedTensors::new()),
        }
    }
}

/// One tensor of each rank at a time, so that the messages take little memory.
fn gather(group: &ProcessGroup, own: NamedTensors) -> Result<NamedTensors> {
    let rounds = exchange(group.host(), &own.len())?.into_iter().max().unwrap_or(0);
    let (mut own, mut all) = (own.into_iter(), NamedTensors::new());
    for _ in 0..rounds {
        let message = encode_tensors(&own.next().into_iter().collect())?;
        for part in gather_parts(group.host(), &[&message])? {
            all.extend(decode_tensors(&part)?);
        }
    }
    Ok(all)
}

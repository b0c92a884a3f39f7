//! What a run writes down so that it can be verified: its fingerprints, and where it computed them.

use std::path::PathBuf;
use std::time::SystemTime;

use isotrain_comm::Group;

use super::starts::{Event, Start, Starts};
use super::{RunProgress, rewind};
use crate::agreement::exchange;
use crate::checkpoint::Manifest;
use crate::fingerprint::{Chain, FinishedStep, ShardDigest, cut_record};
use crate::identity::Identity;
use crate::machine::{Machine, spell_variables};
use crate::step::StepControl;
use crate::{Result, notice};

pub(super) struct Recorder {
    /// `None` if fingerprints are turned off.
    chain: Option<Chain>,
    /// On rank 0 only.
    folder: Option<PathBuf>,
    alone: Group,
    start: Start,
    /// A start that trains nothing writes nothing.
    has_trained: bool,
}

impl Recorder {
    /// Call it once `run` is at its checkpoint. A replay has another run's record, and keeps none.
    pub fn begin(
        run: &mut RunProgress,
        steps: &mut StepControl,
        identity: &Identity,
        checkpoint: Option<&Manifest>,
        is_replay: bool,
    ) -> Result<Self> {
        let folder = run.work_dir.clone().filter(|_| run.is_master());
        let skipped = folder.as_deref().map(rewind::skipped_steps).transpose()?;
        steps.checks.skipped = exchange(&steps.group, &skipped.unwrap_or_default())?.swap_remove(0);
        let start = Start {
            step: run.step(),
            wall_time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            job: identity.hash()?,
            ranks: steps.group.world_size(),
            machines: steps.machines.clone(),
        };
        let mut chain = steps
            .checks
            .takes_fingerprints
            .then(|| Chain::new(run.step(), checkpoint))
            .transpose()?;
        run.fingerprint = chain.as_ref().and_then(Chain::head);
        let starts = folder.as_deref().map(Starts::read).unwrap_or_default();
        let earlier = if is_replay {
            starts.of_step(run.step() + 1)
        } else {
            starts.last().filter(|_| checkpoint.is_some() && !run.is_over())
        };
        let earlier = earlier.and_then(|start| start.machines.first()).cloned();
        if let Some(machine) = exchange(&steps.group, &earlier)?.swap_remove(0) {
            machine.relaunch_to_match(&steps.group)?;
        }
        let folder = folder.filter(|_| !is_replay);
        if let Some(folder) = &folder {
            if let Some((before, now)) = earlier.zip(start.machines.first()) {
                warn_of_other_machine(&before, now);
            }
            let same_until = repeats_until(&starts, run, steps, &start);
            match &mut chain {
                Some(chain) => chain.keep_in(folder, same_until)?,
                None if run.is_over() => {}
                None => cut_record(folder, run.step())?,
            }
        }
        Ok(Self { chain, folder, alone: Group::single(), start, has_trained: false })
    }

    /// Takes the fingerprint of the oldest step that has none. Every rank must call it.
    pub fn end_step(
        &mut self,
        run: &mut RunProgress,
        steps: &mut StepControl,
        batches: Vec<ShardDigest>,
    ) -> Result<Option<FinishedStep>> {
        let Some(chain) = &mut self.chain else {
            return self.write_start().map(|()| None);
        };
        let phases = std::mem::take(&mut steps.checks.phases);
        // An elastic run has exchanged all digests already.
        let group = if steps.is_elastic() { &self.alone } else { &steps.group };
        let step = chain.gather(group, steps.shards.count(), batches, phases)?;
        let difference = chain.add(&step)?;
        run.fingerprint = chain.head();
        // Only now, so that another job's record is never taken for this start's.
        self.write_start()?;
        if let Some((difference, folder)) = difference.zip(self.folder.as_ref()) {
            notice::warn(format!(
                "the resume does not repeat what the run had computed, at {difference}\n\
                 hint: the run goes on, to other weights than an unbroken one's. Usually {}",
                difference.causes()
            ));
            Event::RepeatedDifferently(difference).append_to(folder)?;
        }
        Ok(Some(step))
    }

    fn write_start(&mut self) -> Result<()> {
        let is_first = !std::mem::replace(&mut self.has_trained, true);
        let folder = self.folder.as_ref().filter(|_| is_first);
        folder.map_or(Ok(()), |folder| Event::Start(self.start.clone()).append_to(folder))
    }

    /// For a process that has joined a run, whose start is another's.
    pub fn join(&mut self) {
        self.has_trained = true;
    }

    /// Records that the steps from here on are computed on other machines too.
    pub fn note_machines(&mut self, run: &RunProgress, steps: &StepControl) -> Result<()> {
        (self.start.step, self.start.ranks) = (run.step(), steps.group.world_size());
        self.start.machines.clone_from(&steps.machines);
        self.has_trained = false;
        self.write_start()
    }

    /// Goes on with the files of a rank 0 that is gone.
    pub fn take_over(&mut self, run: &RunProgress, steps: &StepControl) -> Result<()> {
        self.folder.clone_from(&run.work_dir);
        let Some(folder) = &self.folder else { return Ok(()) };
        let starts = Starts::read(folder);
        let same_until = repeats_until(&starts, run, steps, &self.start);
        self.chain.iter_mut().try_for_each(|chain| chain.take_over(folder, same_until))?;
        if self.has_trained && starts.last().is_none_or(|last| last.job != self.start.job) {
            Event::Start(self.start.clone()).append_to(folder)?;
        }
        Ok(())
    }

    pub fn save(&self, manifest: &mut Manifest) -> Result<()> {
        self.chain.iter().try_for_each(|chain| chain.save(manifest))
    }
}

/// The last recorded step that this start should compute again to the same bits.
fn repeats_until(starts: &Starts, run: &RunProgress, steps: &StepControl, start: &Start) -> u64 {
    if steps.is_repeatable() { starts.same_job_until(run.step(), &start.job) } else { 0 }
}

fn warn_of_other_machine(before: &Machine, now: &Machine) {
    let lines =
        String::from_iter(before.list_changes(now).iter().map(|line| format!("\n  {line}")));
    if lines.is_empty() {
        return;
    }
    let hint = match &before.variables_to_match()[..] {
        [] => String::new(),
        variables => format!("\nhint: stop it, and start it with {}", spell_variables(variables)),
    };
    notice::warn(format!(
        "this machine may round differently from the one that the run was on, so the bits may differ from an uninterrupted run's:{lines}{hint}"
    ));
}

//! How the loop goes on when ranks are lost, let in or let out.

use isotrain_comm::LiveChanges;
use isotrain_core::agreement::exchange;

use super::session::Session;
use crate::checkpoint::Checkpoint;
use crate::tensor_bytes::Writable;
use crate::{Device, Model, Result, RunState};

impl<M: Model<Batch: Send + 'static>> Session<M> {
    /// After the hooks have set the run up.
    pub(super) fn become_elastic(&mut self) -> Result<()> {
        let RunState { progress, replica, .. } = &mut self.runner.state;
        let is_joining = replica.group.host().is_joining();
        if !self.control.become_elastic(progress, &mut replica.control, LiveChanges::All, None)? {
            return Ok(());
        }
        replica.settle()?;
        // A newcomer has had each shard's own buffers with the run's state.
        if !is_joining || replica.control.settings.broadcast_buffers {
            replica.mirror_buffers()?;
        }
        if !is_joining {
            return Ok(());
        }
        let has_met = self.control.meet_after_pause();
        self.finish_change(has_met.map_err(Into::into))
    }

    /// Repeats `work` on the other ranks for as long as it fails because one is lost.
    pub(super) fn surviving<T>(
        &mut self,
        mut work: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        loop {
            match work(self) {
                Err(error) if self.control.can_recover() => self.finish_change(Err(error))?,
                outcome => return outcome,
            }
        }
    }

    /// Between two steps, lets newcomers in or surplus ranks out.
    pub(super) fn pause_for_other_ranks(&mut self) -> Result<()> {
        self.surviving(|own| {
            let RunState { progress, replica, .. } = &own.runner.state;
            let manifest = own.control.begin_hand_over(progress, &replica.control)?;
            let checkpoint = own.snapshot(manifest)?.0.map(Writable);
            Ok(own.control.end_hand_over(&checkpoint)?)
        })?;
        let has_newcomers = self.regroup()?;
        let handed =
            self.control.send_run(has_newcomers).and_then(|()| self.control.meet_after_pause());
        self.finish_change(handed.map_err(Into::into))
    }

    /// Tells the hooks of the new ranks. After a loss, and any further one, it first waits for those.
    fn finish_change(&mut self, mut outcome: Result<()>) -> Result<()> {
        // The hooks that follow must draw what they would in an unbroken run.
        let devices = [Device::CPU, self.runner.state.replica.device];
        let [on_host, on_device] = devices.map(Device::generator_state);
        let generators = [on_host?, on_device?];
        loop {
            match outcome.and_then(|()| self.meet_the_new_ranks()) {
                Err(_) if self.control.can_recover() => outcome = self.regroup().map(drop),
                told => break told?,
            }
        }
        Ok(devices
            .iter()
            .zip(&generators)
            .try_for_each(|(own, state)| own.set_generator_state(state))?)
    }

    fn meet_the_new_ranks(&mut self) -> Result<()> {
        let super::Runner { hooks, state, .. } = &mut self.runner;
        self.control.compare_machines(&state.progress, &mut state.replica.control)?;
        state.replica.group.reconnect(state.replica.device)?;
        hooks.iter_mut().try_for_each(|hook| hook.after_ranks_changed(state))
    }

    /// Returns whether newcomers have come.
    fn regroup(&mut self) -> Result<bool> {
        let RunState { progress, replica, .. } = &mut self.runner.state;
        replica.settle()?;
        let change = self.control.regroup(progress, &mut replica.control, self.logs.as_mut())?;
        if change.has_new_master && self.has_masters_hook_state {
            replica.group.host().start_again("a hook has kept state on rank 0 alone");
        }
        replica.deal().map(|()| change.newcomers > 0)
    }

    /// Notes whether the hooks would save on another rank what they have saved on rank 0.
    pub(super) fn compare_hooks(
        &mut self,
        checkpoint: &Checkpoint,
        engines: &[String],
    ) -> Result<()> {
        let replica = &self.runner.state.replica;
        if replica.control.is_elastic() {
            let hooks =
                checkpoint.0.manifest.hooks.iter().filter(|(key, _)| !engines.contains(key));
            let own = Vec::from_iter(hooks.map(|(key, state)| format!("{key} {state}")));
            self.has_masters_hook_state |=
                exchange(replica.group.host(), &own)?.iter().any(|other| *other != own);
        }
        Ok(())
    }
}

use std::error::Error;

use crate::{Device, Failure, Launcher, ProcessGroup};

/// Runs `work` on `nproc` processes of this host, and returns once all have ended.
///
/// Under torchrun, Slurm or mpirun, the ranks are those that it has started. Otherwise
/// each rank is a new run of this program, so code before this call runs in every process, and
/// code after it only once. Every rank starts with one libtorch thread and libtorch's seed 0. If
/// one fails, all end and the first cause is returned: see [`Launcher::run`].
///
/// ```no_run
/// isotrain::launch(2, |group| {
///     println!("rank {} of {}", group.rank(), group.world_size());
///     group.barrier()
/// })?;
/// # Ok::<(), isotrain::Failure>(())
/// ```
pub fn launch<E>(
    nproc: usize,
    work: impl FnOnce(ProcessGroup) -> Result<(), E>,
) -> Result<(), Failure>
where
    E: Into<Box<dyn Error>>,
{
    launch_with(&Launcher::new(nproc), work)
}

/// [`launch`], with a launcher's other settings.
pub fn launch_with<E>(
    launcher: &Launcher,
    work: impl FnOnce(ProcessGroup) -> Result<(), E>,
) -> Result<(), Failure>
where
    E: Into<Box<dyn Error>>,
{
    isotrain_torch::prepare_process();
    launcher.clone().network(&isotrain_torch::C10d).run(|group| -> Result<(), Box<dyn Error>> {
        let group = ProcessGroup::from(group);
        tch::set_num_threads(1);
        Device::CPU.seed(0)?;
        work(group.clone()).map_err(|error| match error.into().downcast::<crate::Error>() {
            Ok(own) => Failure::from(*own).into(),
            Err(other) => other,
        })?;
        Ok(group.disconnect()?)
    })
}

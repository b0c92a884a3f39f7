//! Which device, if any, has a link of its own.

use std::collections::HashSet;
use std::sync::{Arc, PoisonError};

use isotrain_comm::{Backend, Cutter};

use super::ProcessGroup;
use super::link::Link;
use crate::device::libraries;
use crate::{Device, Error, Result};

#[derive(Debug)]
pub(super) struct Connection {
    pub device: Device,
    pub link: Link,
}

impl Connection {
    pub fn aborter(self: &Arc<Self>) -> Cutter {
        let own = Arc::clone(self);
        Box::new(move || own.link.abort())
    }
}

impl ProcessGroup {
    /// Gives tensors on `device` its own back end, such as NCCL. Every rank must call it.
    ///
    /// Without one they travel through the host, to the same bits. If the launcher did not ask for
    /// that, the reason is returned.
    pub fn connect(&self, device: Device) -> Result<Option<String>> {
        let backend = self.0.backend();
        if backend == Backend::Nccl && device.kind != Device::CUDA.kind {
            return Err(Error::Tensor(format!(
                "NCCL connects GPUs, and the model is on {device}\nhint: add --device cuda"
            )));
        }
        let is_wanted =
            backend == Backend::Nccl || (backend == Backend::Auto && self.world_size() > 1);
        if device.is_cpu() || !is_wanted || self.0.is_joining() || self.link(device).is_some() {
            return Ok(None);
        }
        let maker = libraries::backend_maker(device);
        if backend == Backend::Auto {
            let own = [self.0.local_ranks()[0], device.index(), maker.is_ok().into()];
            let all = self.0.all_gather(&own.map(|number| number as i64))?;
            let all = all.as_chunks::<3>().0;
            if let Some(rank) = all.iter().position(|[.., has_one]| *has_one == 0) {
                return Ok(Some(maker.map_or_else(
                    |error| error.to_string(),
                    |_| format!("rank {rank} has no back end"),
                )));
            }
            if HashSet::<_>::from_iter(all).len() < all.len() {
                return Ok(Some("ranks share a device".into()));
            }
        }
        let (maker, watchdog) = (maker?, self.0.start_watchdog(|| Box::new(|| ()))?);
        let link = Link::open(&self.0, maker);
        watchdog.map_or(Ok(()), |watchdog| watchdog.finish(link.is_ok()))?;
        let connection = Connection { device, link: link? };
        *self.1.lock().unwrap_or_else(PoisonError::into_inner) = Some(connection.into());
        Ok(None)
    }

    /// Follows a change of the ranks. Every rank must call it.
    #[doc(hidden)]
    pub fn reconnect(&self, device: Device) -> Result<()> {
        let last = self.1.lock().unwrap_or_else(PoisonError::into_inner).take();
        last.iter().for_each(|connection| self.0.abort_in_time(connection.aborter()));
        self.connect(device).map(drop)
    }

    /// Whether tensors on `device` travel by its own back end.
    pub fn is_connected(&self, device: Device) -> bool {
        self.link(device).is_some()
    }

    /// Undoes [`connect`](Self::connect). Every rank must call it, as `isotrain::launch` does.
    pub fn disconnect(&self) -> Result<()> {
        let link = self.1.lock().unwrap_or_else(PoisonError::into_inner).take();
        link.and_then(Arc::into_inner).map_or(Ok(()), |Connection { link, .. }| {
            self.0.meet("the end of its work")?;
            link.close()
        })
    }

    pub(super) fn link(&self, device: Device) -> Option<Arc<Connection>> {
        self.1
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
            .filter(|link| link.device == device)
    }
}

//! Who the ranks are, and which of them share a host.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Backend, Place};
use crate::call::name_ranks;

/// Renames a host. Ranks under different names never share memory.
const HOST_VARIABLE: &str = "ISOTRAIN_HOST";

/// What a rank says of itself when it joins.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct RankInfo {
    pub rank: usize,
    pub world_size: usize,
    pub backend: Backend,
    pub host: String,
    machine: String,
    /// An empty memory file. That of a host's first rank becomes the host's segment.
    pub memory: PathBuf,
}

pub(crate) fn host_name() -> String {
    let named = std::env::var(HOST_VARIABLE).ok().filter(|name| !name.is_empty());
    named.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into())
}

impl RankInfo {
    pub fn new(place: &Place, memory: PathBuf) -> Self {
        Self {
            rank: place.rank,
            world_size: place.world_size,
            backend: place.backend,
            host: host_name(),
            machine: crate::os::machine(),
            memory,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Topology {
    /// By rank.
    #[serde(rename = "cards")]
    pub ranks: Vec<RankInfo>,
    /// Where other hosts have reached rank 0's, whose own name may lead to loopback there.
    pub outer_address: Option<IpAddr>,
}

impl Topology {
    /// The ranks of each host, in the order of their first.
    pub fn hosts(&self) -> Vec<Vec<usize>> {
        let (mut hosts, mut places) = (Vec::new(), HashMap::new());
        for info in &self.ranks {
            let place = *places.entry((&info.host, &info.machine)).or_insert(hosts.len());
            hosts.resize(hosts.len().max(place + 1), Vec::new());
            hosts[place].push(info.rank);
        }
        hosts
    }

    /// Reads like `ranks 2, 3 on beta and rank 4 on gamma`.
    pub fn name(&self, ranks: &[usize]) -> String {
        let of_host = |mut own: Vec<usize>| {
            own.retain(|rank| ranks.contains(rank));
            Some(format!("{} on {}", name_ranks(&own), self.ranks[*own.first()?].host))
        };
        Vec::from_iter(self.hosts().into_iter().filter_map(of_host)).join(" and ")
    }
}

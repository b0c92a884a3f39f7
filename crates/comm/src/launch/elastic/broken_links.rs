//! Decides which hosts must go when links that carry their data are cut.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::elastic::{Host, MASTER};

/// All links of one host fail within this time of each other, since their probes are not in step.
const SHOW_WITHIN: Duration = Duration::from_secs(2);

/// A link's ends, with the lower number first.
type Link = (Host, Host);

#[derive(Default)]
pub(super) struct BrokenLinks {
    links: BTreeSet<Link>,
    since: Option<Instant>,
}

impl BrokenLinks {
    pub fn record(&mut self, first: Host, second: Host) {
        self.links.insert((first.min(second), first.max(second)));
        self.since.get_or_insert_with(Instant::now);
    }

    /// Returns which of the `others` (all hosts but the master) to drop, once every broken link has
    /// had time to be reported.
    pub fn take_verdict(&mut self, others: &[Host]) -> Vec<Host> {
        if self.since.take_if(|since| others.len() < 2 || since.elapsed() > SHOW_WITHIN).is_none() {
            return Vec::new();
        }
        let is_present = |host| host == MASTER || others.contains(&host);
        self.links.retain(|&(first, second)| is_present(first) && is_present(second));
        hosts_to_drop(std::mem::take(&mut self.links))
    }
}

/// Prefers hosts that the master cannot reach, then those with most broken links, then the last.
fn hosts_to_drop(mut links: BTreeSet<Link>) -> Vec<Host> {
    let mut dropped = Vec::new();
    loop {
        let mut counts = BTreeMap::<Host, usize>::new();
        let ends = links.iter().flat_map(|&(first, second)| [first, second]);
        ends.filter(|&host| host != MASTER).for_each(|host| *counts.entry(host).or_default() += 1);
        let blame = |&(host, count): &(Host, usize)| (links.contains(&(MASTER, host)), count, host);
        let Some((host, _)) = counts.into_iter().max_by_key(blame) else { return dropped };
        links.retain(|&(first, second)| first != host && second != host);
        dropped.push(host);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_host_whose_links_are_cut_goes_unless_it_is_the_master() {
        let dropped = |links: &[Link]| hosts_to_drop(links.iter().copied().collect());
        assert_eq!(dropped(&[(0, 1), (1, 2), (1, 3)]), [1]);
        assert_eq!(dropped(&[(1, 2), (1, 3)]), [1]);
        assert_eq!(dropped(&[(0, 1), (1, 2)]), [1]);
        assert_eq!(dropped(&[(1, 2)]), [2]);
        assert_eq!(dropped(&[(0, 1), (0, 2)]), [2, 1]);
        assert_eq!(dropped(&[(0, 2), (0, 3), (1, 2), (1, 3)]), [3, 2], "a partition");
    }

    #[test]
    fn a_verdict_waits_for_further_broken_links_and_passes_over_hosts_that_have_gone() {
        let mut broken_links = BrokenLinks::default();
        broken_links.record(2, 1);
        assert!(broken_links.take_verdict(&[1, 2, 3]).is_empty());
        broken_links.record(1, MASTER);
        broken_links.record(3, 4);
        broken_links.since = broken_links.since.map(|since| since - SHOW_WITHIN);
        assert_eq!(broken_links.take_verdict(&[1, 2, 3]), [1]);
        assert!(broken_links.take_verdict(&[2]).is_empty());
    }
}

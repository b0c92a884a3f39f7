//! Decides which hosts must go when links that carry their data are cut.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::elastic::{Host, MASTER};

/// All links of one host fail within this time of each other, since their probes are not in step.
const SHOW_WITHIN: Duration = Duration::from_secs(2);

/// A link's ends, with the lower number first.
type Link = (Host, Host);

#[derive(Default)]
pub(super) struct Cuts {
    links: BTreeSet<Link>,
    since: Option<Instant>,
}

impl Cuts {
    pub fn note(&mut self, one: Host, other: Host) {
        self.links.insert((one.min(other), one.max(other)));
        self.since.get_or_insert_with(Instant::now);
    }

    /// Returns those to drop of the `others` beside the master, once all cuts have had time to show.
    pub fn take_verdict(&mut self, others: &[Host]) -> Vec<Host> {
        if self.since.take_if(|since| others.len() < 2 || since.elapsed() > SHOW_WITHIN).is_none() {
            return Vec::new();
        }
        let is_present = |host| host == MASTER || others.contains(&host);
        self.links.retain(|&(first, second)| is_present(first) && is_present(second));
        hosts_to_drop(std::mem::take(&mut self.links))
    }
}

/// First those that the master cannot reach, then those with most cuts, and then the last.
fn hosts_to_drop(mut links: BTreeSet<Link>) -> Vec<Host> {
    let mut dropped = Vec::new();
    loop {
        let mut cuts = BTreeMap::<Host, usize>::new();
        let ends = links.iter().flat_map(|&(first, second)| [first, second]);
        ends.filter(|&host| host != MASTER).for_each(|host| *cuts.entry(host).or_default() += 1);
        let blame = |&(host, cuts): &(Host, usize)| (links.contains(&(MASTER, host)), cuts, host);
        let Some((host, _)) = cuts.into_iter().max_by_key(blame) else { return dropped };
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
    fn a_verdict_waits_for_further_cuts_and_passes_over_hosts_that_have_gone() {
        let mut cuts = Cuts::default();
        cuts.note(2, 1);
        assert!(cuts.take_verdict(&[1, 2, 3]).is_empty());
        cuts.note(1, MASTER);
        cuts.note(3, 4);
        cuts.since = cuts.since.map(|since| since - SHOW_WITHIN);
        assert_eq!(cuts.take_verdict(&[1, 2, 3]), [1]);
        assert!(cuts.take_verdict(&[2]).is_empty());
    }
}

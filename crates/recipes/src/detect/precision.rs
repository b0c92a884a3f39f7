//! Average precision as the COCO benchmark defines it, for objects of all sizes.

use isotrain::data::images::BoundingBox;

use super::found::Found;

/// The overlaps that count as a hit: 0.5, 0.55, … 0.95.
const THRESHOLDS: usize = 10;
/// Precision is read at the recalls 0, 0.01, … 1.
const RECALLS: usize = 101;

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Hit,
    Miss,
    InCrowd,
}

/// One class's boxes over all images.
#[derive(Clone, Default)]
pub(super) struct Tally {
    /// How many there are to find, crowds aside.
    pub objects: u32,
    judged: Vec<(f64, [Verdict; THRESHOLDS])>,
}

/// Intersection over union, or for a crowd the share of `found` that lies in it.
fn overlap(found: &Found, object: &BoundingBox) -> f64 {
    let ([x, y, width, height], [left, top, right, bottom]) =
        (found.bbox, object.edges.map(f64::from));
    let shared = (right.min(x + width) - left.max(x)).max(0.0)
        * (bottom.min(y + height) - top.max(y)).max(0.0);
    let rest = if object.crowd { 0.0 } else { (right - left) * (bottom - top) - shared };
    shared / (width * height + rest)
}

/// Counts an image in the tally of each class. `found` has the likeliest first.
pub(super) fn count_image(tallies: &mut [Tally], found: &[Found], objects: &[BoundingBox]) {
    objects
        .iter()
        .for_each(|object| tallies[object.class as usize].objects += u32::from(!object.crowd));
    let mut taken = vec![[false; THRESHOLDS]; objects.len()];
    for detection in found {
        let rivals =
            objects.iter().enumerate().filter(|(_, object)| object.class == detection.class);
        let rivals = Vec::from_iter(
            rivals.map(|(at, object)| (at, object.crowd, overlap(detection, object))),
        );
        let verdicts = std::array::from_fn(|level| {
            let near =
                || rivals.iter().filter(|(.., overlap)| *overlap >= 0.5 + 0.05 * level as f64);
            let free = near().filter(|(at, crowd, _)| !crowd && !taken[*at][level]);
            match free.max_by(|a, b| a.2.total_cmp(&b.2)) {
                Some((at, ..)) => {
                    taken[*at][level] = true;
                    Verdict::Hit
                }
                None if near().any(|(_, crowd, _)| *crowd) => Verdict::InCrowd,
                None => Verdict::Miss,
            }
        });
        tallies[detection.class as usize].judged.push((detection.score, verdicts));
    }
}

impl Tally {
    /// At each threshold, unless there is nothing to find. Of equal scores, the earlier comes first.
    pub fn average_precisions(mut self) -> Option<[f64; THRESHOLDS]> {
        self.judged.sort_by(|a, b| b.0.total_cmp(&a.0));
        (self.objects > 0).then(|| std::array::from_fn(|level| self.average_precision(level)))
    }

    fn average_precision(&self, level: usize) -> f64 {
        let verdicts = self.judged.iter().map(|(_, verdicts)| verdicts[level]);
        let ranked = (1..).zip(verdicts.filter(|verdict| *verdict != Verdict::InCrowd));
        let hits = (1..).zip(ranked.filter(|(_, verdict)| *verdict == Verdict::Hit));
        let point = |(hits, (rank, _)): (u32, (u32, _))| {
            [self.objects, rank].map(|all| f64::from(hits) / f64::from(all))
        };
        let curve = Vec::from_iter(hits.map(point));
        let best_beyond = |step: usize| {
            let beyond = curve.iter().filter(|[recall, _]| *recall >= step as f64 * 0.01);
            beyond.fold(0.0, |best, [_, precision]| precision.max(best))
        };
        (0..RECALLS).map(best_beyond).sum::<f64>() / RECALLS as f64
    }
}

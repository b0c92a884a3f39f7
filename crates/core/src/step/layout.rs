//! Where each tensor lies in the flat buckets. Nothing here depends on the number of ranks.

use std::ops::Range;

use crate::{Error, Result};

/// torch aligns its own tensors like this, and its kernels may round differently otherwise.
const ALIGNMENT: usize = 64;
/// On the CPU, a gradient's norm is summed over pieces of so many elements. This decides its bits.
pub const CPU_PIECE: usize = 1 << 15;
/// Large enough to hide a message's latency, and small enough for the first to leave early.
const OVERLAP_BYTES: usize = 4 << 20;
/// A message is cut into a slice for each peer, and smaller slices would be all latency.
const SLICE_BYTES: usize = 256 << 10;

/// A tensor to be laid out. `K` is the loop's name for an element type.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct TensorSpec<K> {
    /// Several, if the tensor is tied.
    pub names: Vec<String>,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
    pub kind: K,
    pub element_bytes: usize,
}

/// The places of some tensors in flat buckets.
#[derive(Debug, PartialEq)]
pub struct Layout<K> {
    /// One for each tensor, in the order given.
    pub slots: Vec<Slot>,
    /// The flat arrays.
    pub buckets: Vec<Bucket<K>>,
}

/// One tensor's place.
#[derive(Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Slot {
    /// Several, if the tensor is tied.
    pub names: Vec<String>,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
    pub bucket: usize,
    /// In the bucket, with the padding that aligns the next slot.
    pub elements: Range<i64>,
}

/// A flat array of one element type.
#[derive(Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Bucket<K> {
    pub kind: K,
    pub element_bytes: usize,
    pub length: i64,
    pub slots: Vec<usize>,
}

/// Neighbouring slots of one bucket.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)]
pub struct Span {
    pub bucket: usize,
    pub elements: Range<i64>,
}

/// Neighbouring parameters whose gradients are sent together, during the backward pass.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct OverlapBucket {
    pub span: Span,
    pub slots: Vec<usize>,
}

impl Slot {
    /// True if any of its names starts so.
    pub fn starts_with(&self, prefix: &str) -> bool {
        self.names.iter().any(|name| name.starts_with(prefix))
    }

    /// The first of its names.
    pub fn name(&self) -> &str {
        &self.names[0]
    }
}

impl<K: PartialEq> Layout<K> {
    /// Packs tensors by type into buckets of at most `cap` bytes. A larger tensor gets its own.
    pub fn new(tensors: impl IntoIterator<Item = TensorSpec<K>>, cap: usize) -> Self {
        let mut layout = Self { slots: Vec::new(), buckets: Vec::new() };
        for TensorSpec { names, shape, strides, kind, element_bytes } in tensors {
            let bytes = shape.iter().product::<i64>() as usize * element_bytes;
            let length = (bytes.next_multiple_of(ALIGNMENT) / element_bytes) as i64;
            let open = layout.buckets.iter().rposition(|bucket| bucket.kind == kind);
            let fits = |&open: &usize| {
                (layout.buckets[open].length + length) as usize * element_bytes <= cap
            };
            let index = open.filter(fits).unwrap_or(layout.buckets.len());
            if index == layout.buckets.len() {
                layout.buckets.push(Bucket { kind, element_bytes, length: 0, slots: Vec::new() });
            }
            let bucket = &mut layout.buckets[index];
            let elements = bucket.length..bucket.length + length;
            bucket.length = elements.end;
            bucket.slots.push(layout.slots.len());
            let strides = dense_strides(&shape, strides);
            layout.slots.push(Slot { names, shape, strides, bucket: index, elements });
        }
        layout
    }

    /// The slots that `phase` does not train, since their names start with none of its `prefixes`.
    pub fn slots_outside(&self, phase: &str, prefixes: &[String]) -> Result<Vec<usize>> {
        let is_idle = |prefix: &&String| !self.slots.iter().any(|slot| slot.starts_with(prefix));
        if let Some(prefix) = prefixes.iter().find(is_idle) {
            return Err(Error::Setting(format!(
                "phase `{phase}` trains `{prefix}`, but no parameter's name starts so"
            )));
        }
        let is_trained = |slot: &Slot| prefixes.iter().any(|prefix| slot.starts_with(prefix));
        Ok((0..self.slots.len()).filter(|&slot| !is_trained(&self.slots[slot])).collect())
    }

    /// Groups the `trained` slots for sending to so many `peers`.
    ///
    /// They go from the last parameter to the first, as gradients mostly arrive.
    pub fn overlap_buckets(
        &self,
        peers: usize,
        trained: impl Fn(usize) -> bool,
    ) -> Vec<OverlapBucket> {
        let enough = OVERLAP_BYTES.max(peers * SLICE_BYTES);
        let mut buckets = Vec::<OverlapBucket>::new();
        let mut bytes = 0;
        for (index, slot) in self.slots.iter().enumerate().rev().filter(|(at, _)| trained(*at)) {
            let adjoins = |last: &&mut OverlapBucket| {
                (last.span.bucket, last.span.elements.start) == (slot.bucket, slot.elements.end)
            };
            match buckets.last_mut().filter(adjoins).filter(|_| bytes < enough) {
                Some(last) => {
                    last.span.elements.start = slot.elements.start;
                    last.slots.push(index);
                }
                None => {
                    bytes = 0;
                    let span = Span { bucket: slot.bucket, elements: slot.elements.clone() };
                    buckets.push(OverlapBucket { span, slots: vec![index] });
                }
            }
            let elements = slot.shape.iter().product::<i64>() as usize;
            bytes += elements * self.buckets[slot.bucket].element_bytes;
        }
        buckets
    }

    /// The fewest spans that cover the selected slots and no others.
    pub fn spans(&self, selected: impl Fn(usize) -> bool) -> Vec<Span> {
        self.spans_by(|slot| selected(slot).then_some(()))
            .into_iter()
            .map(|(span, ())| span)
            .collect()
    }

    /// The fewest spans that cover the slots that have a key, with one key in each span.
    pub fn spans_by<T: PartialEq>(&self, key: impl Fn(usize) -> Option<T>) -> Vec<(Span, T)> {
        let mut spans: Vec<(Span, T)> = Vec::new();
        let in_memory_order = self.buckets.iter().flat_map(|bucket| &bucket.slots);
        for (slot, key) in in_memory_order.filter_map(|&slot| Some((&self.slots[slot], key(slot)?)))
        {
            match spans.last_mut() {
                Some((span, last))
                    if (span.bucket, span.elements.end, &*last)
                        == (slot.bucket, slot.elements.start, &key) =>
                {
                    span.elements.end = slot.elements.end;
                }
                _ => {
                    spans.push((Span { bucket: slot.bucket, elements: slot.elements.clone() }, key))
                }
            }
        }
        spans
    }
}

/// The tensor's own strides, such as channels-last ones, unless they leave gaps or overlap.
fn dense_strides(shape: &[i64], strides: Vec<i64>) -> Vec<i64> {
    let mut steps: Vec<_> = strides.iter().zip(shape).filter(|(_, size)| **size != 1).collect();
    steps.sort();
    let covered =
        steps.iter().try_fold(1, |next, (stride, size)| (**stride == next).then(|| next * **size));
    match covered {
        Some(_) => strides,
        None => (1..=shape.len()).map(|after| shape[after..].iter().product()).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each tensor is a length, and the size of an element.
    fn layout(tensors: &[(i64, usize)], cap: usize) -> Layout<usize> {
        let spec = |&(length, size): &(i64, usize)| TensorSpec {
            names: vec![String::new()],
            shape: vec![length],
            strides: vec![1],
            kind: size,
            element_bytes: size,
        };
        Layout::new(tensors.iter().map(spec), cap)
    }

    #[test]
    fn buckets_hold_one_type_up_to_the_cap_and_a_larger_tensor_travels_alone() {
        let (float, int) = (4, 8);
        let layout =
            layout(&[(3, float), (1, int), (17, float), (100, float), (16, float), (2, int)], 256);
        let places: Vec<_> =
            layout.slots.iter().map(|slot| (slot.bucket, slot.elements.clone())).collect();
        assert_eq!(
            places,
            [(0, 0..16), (1, 0..8), (0, 16..48), (2, 0..112), (3, 0..16), (1, 8..16)]
        );
    }

    #[test]
    fn spans_join_neighbours_and_leave_out_the_rest() {
        let layout = layout(&[(16, 4); 5], 1 << 20);
        let spans: Vec<_> =
            layout.spans(|slot| slot != 2).into_iter().map(|span| span.elements).collect();
        assert_eq!(spans, [0..32, 48..80]);
    }
}

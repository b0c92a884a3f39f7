//! Where each tensor lies in the flat buckets. Nothing here depends on the number of ranks.

use std::ops::Range;

use tch::{Kind, Tensor};

use crate::Device;

/// libtorch aligns its own tensors like this, and its kernels may round differently otherwise.
const ALIGNMENT: usize = 64;

#[derive(Debug, PartialEq)]
pub(crate) struct Layout {
    pub slots: Vec<Slot>,
    pub buckets: Vec<Bucket>,
    pub device: Device,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Slot {
    /// Several, if the tensor is tied.
    pub names: Vec<String>,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
    pub bucket: usize,
    /// In the bucket, with the padding that aligns the next slot.
    pub elements: Range<i64>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Bucket {
    pub kind: Kind,
    pub length: i64,
    pub slots: Vec<usize>,
}

/// Neighbouring slots of one bucket.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Run {
    pub bucket: usize,
    pub elements: Range<i64>,
}

impl Slot {
    pub fn starts_with(&self, prefix: &str) -> bool {
        self.names.iter().any(|name| name.starts_with(prefix))
    }

    pub fn name(&self) -> &str {
        &self.names[0]
    }
}

impl Layout {
    /// Packs tensors by type into buckets of at most `cap` bytes. A larger tensor gets its own.
    pub fn new(tensors: &[(Vec<String>, Tensor)], cap: usize, device: Device) -> Self {
        let mut layout = Self { slots: Vec::new(), buckets: Vec::new(), device };
        for (names, tensor) in tensors {
            let (kind, size) = (tensor.kind(), tensor.kind().elt_size_in_bytes());
            let length = ((tensor.numel() * size).next_multiple_of(ALIGNMENT) / size) as i64;
            let open = layout.buckets.iter().rposition(|bucket| bucket.kind == kind);
            let fits =
                |&open: &usize| (layout.buckets[open].length + length) as usize * size <= cap;
            let index = open.filter(fits).unwrap_or(layout.buckets.len());
            if index == layout.buckets.len() {
                layout.buckets.push(Bucket { kind, length: 0, slots: Vec::new() });
            }
            let bucket = &mut layout.buckets[index];
            let elements = bucket.length..bucket.length + length;
            bucket.length = elements.end;
            bucket.slots.push(layout.slots.len());
            let (shape, strides) = (tensor.size(), dense_strides(tensor));
            layout.slots.push(Slot {
                names: names.clone(),
                shape,
                strides,
                bucket: index,
                elements,
            });
        }
        layout
    }

    /// The fewest runs that cover the selected slots and no others.
    pub fn runs(&self, selected: impl Fn(usize) -> bool) -> Vec<Run> {
        self.runs_by(|slot| selected(slot).then_some(())).into_iter().map(|(run, ())| run).collect()
    }

    /// The fewest runs that cover the slots that have a key, with one key in each run.
    pub fn runs_by<K: PartialEq>(&self, key: impl Fn(usize) -> Option<K>) -> Vec<(Run, K)> {
        let mut runs: Vec<(Run, K)> = Vec::new();
        let in_memory_order = self.buckets.iter().flat_map(|bucket| &bucket.slots);
        for (slot, key) in in_memory_order.filter_map(|&slot| Some((&self.slots[slot], key(slot)?)))
        {
            match runs.last_mut() {
                Some((run, last))
                    if (run.bucket, run.elements.end, &*last)
                        == (slot.bucket, slot.elements.start, &key) =>
                {
                    run.elements.end = slot.elements.end;
                }
                _ => runs.push((Run { bucket: slot.bucket, elements: slot.elements.clone() }, key)),
            }
        }
        runs
    }
}

/// The tensor's own strides, such as channels-last ones, unless they leave gaps or overlap.
fn dense_strides(tensor: &Tensor) -> Vec<i64> {
    let (shape, strides) = (tensor.size(), tensor.stride());
    let mut steps: Vec<_> = strides.iter().zip(&shape).filter(|(_, size)| **size != 1).collect();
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

    fn layout(tensors: &[(i64, Kind)], cap: usize) -> Layout {
        let named = |&(length, kind): &(i64, Kind)| {
            (vec![String::new()], Tensor::zeros([length], (kind, tch::Device::Cpu)))
        };
        Layout::new(&tensors.iter().map(named).collect::<Vec<_>>(), cap, Device::CPU)
    }

    #[test]
    fn buckets_hold_one_type_up_to_the_cap_and_a_larger_tensor_travels_alone() {
        let (float, int) = (Kind::Float, Kind::Int64);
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
    fn runs_join_neighbours_and_leave_out_the_rest() {
        let layout = layout(&[(16, Kind::Float); 5], 1 << 20);
        let runs: Vec<_> =
            layout.runs(|slot| slot != 2).into_iter().map(|run| run.elements).collect();
        assert_eq!(runs, [0..32, 48..80]);
    }
}

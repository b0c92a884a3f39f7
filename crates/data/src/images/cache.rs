//! Decoded images in memory that the ranks of a host share.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock, Weak};

use isotrain_comm::{Group, HostMemory};

use super::{DecodeOptions, Image, Source};
use crate::{Error, Result};

/// The first word counts the bytes that are taken. Then each image has a state and a shape.
const WORDS_AN_IMAGE: usize = 2;
const ABSENT: u64 = 0;
const CLAIMED: u64 = 1;
/// A state from here on is this plus the image's place.
const STORED: u64 = 2;

/// A bounded store of one source's decoded images. It never changes what a loader yields.
///
/// It keeps the images that come first and evicts none. Every image is wanted once an epoch, so
/// that gives as many hits as any rule could.
#[derive(Debug, Clone)]
pub struct Cache {
    memory: Arc<HostMemory>,
    room: u64,
    slots: Range<usize>,
    contents: Arc<OnceLock<Contents>>,
}

/// The source, its decoding and the channels.
type Contents = (Weak<dyn Source>, DecodeOptions, usize);

impl Cache {
    /// A cache for each of some sources of these lengths, in at most `bytes` a host for all.
    ///
    /// Every rank of `group` must call it. Memory is taken as images arrive.
    pub fn shared<const N: usize>(
        group: &Group,
        bytes: u64,
        lengths: [usize; N],
    ) -> Result<[Self; N]> {
        let words = 1 + WORDS_AN_IMAGE * lengths.iter().sum::<usize>();
        let room = bytes.saturating_sub(8 * words as u64);
        let memory = HostMemory::new(group, words)
            .map_err(|error| Error::other(format!("cannot make the image cache: {error}")))?;
        let (memory, mut end) = (Arc::new(memory), 0);
        Ok(lengths.map(|length| {
            end += length;
            let (slots, contents) = (end - length..end, Arc::default());
            Self { memory: Arc::clone(&memory), room, slots, contents }
        }))
    }

    /// A quarter of the host's memory, or of what this process's control group may use.
    pub fn default_bytes() -> u64 {
        isotrain_comm::memory_of_host().unwrap_or(0) / 4
    }

    /// How many of this source's images it holds.
    pub fn images(&self) -> usize {
        let is_stored = |[state, _]: &[AtomicU64; 2]| state.load(Relaxed) >= STORED;
        self.entries().iter().filter(|entry| is_stored(entry)).count()
    }

    /// The bytes of pixels that it holds, with those of the caches that were made with it.
    pub fn bytes(&self) -> u64 {
        self.memory.words()[0].load(Relaxed)
    }

    /// The first use decides what the cache holds.
    pub(super) fn check_use(
        &self,
        source: &Arc<dyn Source>,
        decoding: DecodeOptions,
        channels: usize,
    ) -> Result<()> {
        let first = self.contents.get_or_init(|| (Arc::downgrade(source), decoding, channels));
        match std::ptr::addr_eq(first.0.as_ptr(), Arc::as_ptr(source))
            && (first.1, first.2) == (decoding, channels)
        {
            true => Ok(()),
            false => Err(Error::other(
                "this cache holds another source's images, or decodes them otherwise\nhint: make a cache for each",
            )),
        }
    }

    fn entries(&self) -> &[[AtomicU64; WORDS_AN_IMAGE]] {
        &self.memory.words()[1..].as_chunks().0[self.slots.clone()]
    }

    pub(super) fn get(&self, index: usize) -> Option<Image> {
        let [state, shape] = self.entries().get(index)?;
        let place = state.load(Acquire).checked_sub(STORED)?;
        let shape = shape.load(Relaxed) as usize;
        let (width, height, channels) = (shape >> 33, shape >> 2 & 0x7FFF_FFFF, shape & 3);
        let mut pixels = vec![0; width * height * channels];
        self.memory.read_at(place, &mut pixels).ok()?;
        Image::new(width, height, channels, pixels).ok()
    }

    /// An image that does not fit stays claimed, and is decoded each time.
    pub(super) fn put(&self, index: usize, image: &Image) {
        let Some([state, shape]) = self.entries().get(index) else { return };
        if state.compare_exchange(ABSENT, CLAIMED, Relaxed, Relaxed).is_err() {
            return;
        }
        let length = image.pixels().len() as u64;
        let grow = |taken: u64| Some(taken + length).filter(|&end| end <= self.room);
        if let Ok(place) = self.memory.words()[0].fetch_update(Relaxed, Relaxed, grow)
            && self.memory.write_at(place, image.pixels()).is_ok()
        {
            let packed = image.width() << 33 | image.height() << 2 | image.channels();
            shape.store(packed as u64, Relaxed);
            state.store(STORED + place, Release);
        }
    }
}

//! The memory that the launcher and its ranks share, and its layout.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{fstat, ftruncate};

use crate::Failure;
use crate::elastic::MembershipTable;
use crate::launch::StopState;

/// Bytes in a window: room for a block of `f64` from each of a rank's partial sums (fewer than
/// 32) and for a block of results. Most rounds use less, and untouched pages cost nothing.
pub(super) const WINDOW: usize = 2 << 20;
const PAGE: usize = 4096;

/// Text that one process writes and, after some synchronisation, others read.
#[repr(C)]
pub(crate) struct Text<const N: usize> {
    length: AtomicUsize,
    bytes: [AtomicU8; N],
}

impl<const N: usize> Text<N> {
    pub fn has_room_for(&self, text: &str) -> bool {
        text.len() <= N
    }

    pub fn set(&self, text: &str) {
        self.bytes.iter().zip(text.bytes()).for_each(|(cell, byte)| cell.store(byte, Relaxed));
        self.length.store(text.len(), Relaxed);
    }

    pub fn get(&self) -> String {
        let cells = self.bytes.iter().take(self.length.load(Relaxed));
        String::from_utf8_lossy(&cells.map(|cell| cell.load(Relaxed)).collect::<Vec<_>>()).into()
    }
}

/// The first reason for which the job must end. Later reasons are its consequences.
#[repr(C)]
pub(crate) struct FirstCause {
    claimed: AtomicBool,
    written: AtomicBool,
    exit_code: AtomicU8,
    is_death: AtomicBool,
    message: Text<{ 32 << 10 }>,
}

impl FirstCause {
    /// Records `failure` unless another came first, and says whether it did.
    pub fn offer(&self, failure: &Failure) -> bool {
        let first = !self.claimed.swap(true, Acquire);
        if first {
            self.message.set(&failure.to_string());
            self.exit_code.store(failure.exit_code(), Relaxed);
            self.is_death.store(failure.is_death(), Relaxed);
            self.written.store(true, Release);
        }
        first
    }

    pub fn get(&self) -> Option<Failure> {
        let read = || match self.is_death.load(Relaxed) {
            true => Failure::death(self.message.get()),
            false => Failure::new(self.message.get()).with_exit_code(self.exit_code.load(Relaxed)),
        };
        self.written.load(Acquire).then(read)
    }
}

/// A text that the first writer sets for good.
#[repr(C)]
pub(crate) struct Request {
    claimed: AtomicBool,
    written: AtomicBool,
    text: Text<{ 4 << 10 }>,
}

impl Request {
    pub fn has_room_for(&self, text: &str) -> bool {
        self.text.has_room_for(text)
    }

    pub fn offer(&self, text: &str) {
        if !self.claimed.swap(true, Acquire) {
            self.text.set(text);
            self.written.store(true, Release);
        }
    }

    pub fn get(&self) -> Option<String> {
        self.written.load(Acquire).then(|| self.text.get())
    }
}

/// What a rank says about the collective that it is entering.
#[repr(C)]
pub(crate) struct Header {
    pub signature: [AtomicU64; 4],
    /// The length of the rank's input, where lengths may differ.
    pub length: AtomicU64,
}

/// One rank's state. The alignment keeps ranks off each other's cache lines.
#[repr(C, align(128))]
pub(crate) struct RankState {
    /// The last round that this rank has finished writing. Others sleep on this word.
    pub round: AtomicU32,
    /// How many ranks are asleep on `round`.
    pub sleepers: AtomicU32,
    /// Set once the rank will join no more collectives.
    pub left: AtomicBool,
    /// Set if the rank has died, and the others may go on without it.
    pub is_lost: AtomicBool,
    /// Used in turn, like the windows.
    pub headers: [Header; 2],
    /// The rank's call in words, written only after a mismatch.
    pub call: Text<256>,
}

#[repr(C)]
struct Control {
    stop: StopState,
    first_cause: FirstCause,
    relaunch: Request,
    table: MembershipTable,
}

/// A [`Control`], then a [`RankState`] and two windows for each rank.
pub(crate) struct Segment {
    file: OwnedFd,
    map: MmapRaw,
    layout: Layout,
}

#[derive(Clone, Copy)]
struct Layout {
    ranks: usize,
    rank_states_at: usize,
    windows_at: usize,
    total: usize,
}

impl Layout {
    fn new(ranks: usize) -> Self {
        let rank_states_at = size_of::<Control>().next_multiple_of(PAGE);
        let windows_at = (rank_states_at + ranks * size_of::<RankState>()).next_multiple_of(PAGE);
        Self { ranks, rank_states_at, windows_at, total: windows_at + 2 * ranks * WINDOW }
    }
}

impl Segment {
    pub fn create(ranks: usize) -> io::Result<Self> {
        Self::lay_out(crate::unnamed_file()?.0.into(), ranks)
    }

    /// Gives a new file its size. Every process that shares it may do so, for the same `ranks`.
    pub fn lay_out(file: OwnedFd, ranks: usize) -> io::Result<Self> {
        ftruncate(&file, Layout::new(ranks).total as u64)?;
        Self::open(file, ranks)
    }

    pub fn open(file: OwnedFd, ranks: usize) -> io::Result<Self> {
        let layout = Layout::new(ranks);
        if fstat(&file)?.st_size as u64 != layout.total as u64 {
            return Err(io::Error::other("the launcher's shared memory has an unexpected size"));
        }
        let map = MmapOptions::new().len(layout.total).map_raw(&file)?;
        Ok(Self { file, map, layout })
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn first_cause(&self) -> &FirstCause {
        &self.control().first_cause
    }

    /// The JSON of a [`Relaunch`](crate::Relaunch).
    pub fn relaunch(&self) -> &Request {
        &self.control().relaunch
    }

    pub fn table(&self) -> &MembershipTable {
        &self.control().table
    }

    /// Makes the round that a dead rank has not finished fail on the others.
    pub fn mark_lost(&self, rank: usize) {
        self.rank_states()[rank].is_lost.store(true, SeqCst);
        crate::os::wake_all(&self.rank_states()[rank].round);
    }

    /// For a new generation. No process may be in a collective.
    pub fn clear_rank_states(&self) {
        for rank_state in self.rank_states() {
            [&rank_state.round, &rank_state.sleepers]
                .iter()
                .for_each(|count| count.store(0, SeqCst));
            [&rank_state.left, &rank_state.is_lost]
                .iter()
                .for_each(|flag| flag.store(false, SeqCst));
        }
    }

    pub fn stop_state(&self) -> &StopState {
        &self.control().stop
    }

    fn control(&self) -> &Control {
        // SAFETY: the page-aligned mapping starts with room for it. It consists of atomics that
        // are valid when zero, and every process writes them only as such.
        unsafe { &*self.map.as_ptr().cast() }
    }

    pub fn rank_states(&self) -> &[RankState] {
        let Layout { rank_states_at, ranks, .. } = self.layout;
        // SAFETY: as for `control`; the layout reserves `ranks` states on a page boundary.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(rank_states_at).cast(), ranks) }
    }

    /// The page-aligned window that `rank` of `ranks` writes for `round`. `Rounds` says who may touch
    /// it when.
    pub fn window(&self, (rank, ranks): (usize, usize), round: u32) -> NonNull<[u8]> {
        let windows_at = self.layout.windows_at;
        assert!(rank < ranks && ranks <= self.layout.ranks);
        // The windows go round the ranks, so that each of two writes the one that it last read.
        // Overwriting what the other has read is six times slower if they share no cache.
        let (set, turn) = (round as usize % 2, round as usize / 2);
        let offset = windows_at + (set * ranks + (rank + turn) % ranks) * WINDOW;
        let start = NonNull::new(self.map.as_mut_ptr().wrapping_add(offset));
        NonNull::slice_from_raw_parts(start.expect("a mapping is never at address zero"), WINDOW)
    }
}

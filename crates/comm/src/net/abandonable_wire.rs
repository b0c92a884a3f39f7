//! Wraps a [`Wire`], so that its calls fail instead of hanging when a rank is lost.
//!
//! If a connection closes in the middle of a message, Gloo never wakes the thread that waits for
//! that message. So a worker thread makes each call, and the caller can abandon it. The worker uses
//! copies of the messages, because it may outlive the caller's buffers.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use super::link::{Buffer, cut};
use super::{Cutter, Wire};
use crate::DType;
use crate::shm::Segment;

const TICK: Duration = Duration::from_millis(50);

/// These move to the worker thread for each call, and come back with its answer.
struct Parts {
    wire: Box<dyn Wire>,
    copies: Buffer,
}

type Work = Box<dyn FnOnce(&mut Parts) -> io::Result<()> + Send>;

pub(super) struct AbandonableWire {
    /// `None` once a call has been abandoned.
    parts: Option<Parts>,
    calls: Sender<(Parts, Work)>,
    answers: Receiver<(Parts, io::Result<()>)>,
    segment: Arc<Segment>,
}

fn abandoned() -> io::Error {
    io::Error::other("a message was abandoned")
}

impl AbandonableWire {
    pub fn new(wire: Box<dyn Wire>, segment: Arc<Segment>) -> io::Result<Self> {
        let (calls, call_queue) = mpsc::channel::<(Parts, Work)>();
        let (answer, answers) = mpsc::channel();
        std::thread::Builder::new().name("wire".into()).spawn(move || {
            for (mut parts, work) in call_queue {
                let outcome = work(&mut parts);
                let _ = answer.send((parts, outcome));
            }
        })?;
        Ok(Self { parts: Some(Parts { wire, copies: Buffer::default() }), calls, answers, segment })
    }

    fn copies(&mut self, length: usize) -> io::Result<&mut [u8]> {
        Ok(self.parts.as_mut().ok_or_else(abandoned)?.copies.bytes(length))
    }

    fn run(&mut self, work: Work) -> io::Result<()> {
        let parts = self.parts.take().ok_or_else(abandoned)?;
        self.calls.send((parts, work)).map_err(|_| abandoned())?;
        loop {
            // Check before waiting, so that the cutter gets a whole tick to wake the worker.
            let is_lost = self.segment.table().lost.get().is_some();
            match self.answers.recv_timeout(TICK) {
                Ok((parts, outcome)) => {
                    self.parts = Some(parts);
                    return outcome;
                }
                Err(RecvTimeoutError::Timeout) if !is_lost => {}
                Err(_) => return Err(abandoned()),
            }
        }
    }
}

impl Wire for AbandonableWire {
    fn exchange(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> io::Result<()> {
        let outgoing = sends.iter().map(|(peer, bytes)| (*peer, bytes.len()));
        let incoming = receives.iter().map(|(peer, room)| (*peer, room.len()));
        let (peers, lengths): (Vec<usize>, Vec<usize>) = outgoing.chain(incoming).unzip();
        let total = lengths.iter().sum();
        let send_count = sends.len();
        for (copy, (_, bytes)) in
            cut(self.copies(total)?, lengths.iter().copied()).into_iter().zip(sends)
        {
            copy.copy_from_slice(bytes);
        }
        let same_lengths = lengths.clone();
        self.run(Box::new(move |Parts { wire, copies }| {
            let copies = cut(copies.bytes(total), same_lengths.into_iter());
            let mut messages = peers.into_iter().zip(copies);
            let sends = messages.by_ref().take(send_count).map(|(peer, bytes)| (peer, &*bytes));
            wire.exchange(&Vec::from_iter(sends), &mut Vec::from_iter(messages))
        }))?;
        let copies = cut(self.copies(total)?, lengths.into_iter());
        for (copy, (_, room)) in copies[send_count..].iter().zip(receives) {
            room.copy_from_slice(copy);
        }
        Ok(())
    }

    fn sum(&mut self, dtype: DType, values: &mut [u8]) -> io::Result<()> {
        let length = values.len();
        self.copies(length)?.copy_from_slice(values);
        self.run(Box::new(move |Parts { wire, copies }| wire.sum(dtype, copies.bytes(length))))?;
        values.copy_from_slice(self.copies(length)?);
        Ok(())
    }

    fn cutter(&self) -> Cutter {
        self.parts.as_ref().map_or_else(|| Box::new(|| ()) as Cutter, |parts| parts.wire.cutter())
    }
}

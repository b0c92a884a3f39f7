//! The network between hosts: the store and Gloo of `torch.distributed`, in `_distributed/gloo.py`.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::IntoRawFd;
use std::sync::Arc;

use isotrain_comm::{Cutter, DType, Network, Store, Wire};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::tensors::lend;

const GLOO: &str = "isotrain._distributed.gloo";

#[derive(Debug)]
pub struct TorchDistributed;

/// A `gloo.Store`.
pub struct PythonStore(pub Py<PyAny>);

/// A `ProcessGroupGloo`. Its methods are called from here, because in a Python frame a signal's
/// handler could raise an exception while a message is on its way to lent memory.
struct PythonWire {
    gloo: Arc<Py<PyAny>>,
    for_ever: Py<PyAny>,
    sum_options: Py<PyAny>,
}

thread_local! {
    static EXIT: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// A `KeyboardInterrupt` or `SystemExit` that has made a call on this thread fail.
pub fn take_exit() -> Option<PyErr> {
    EXIT.take()
}

/// Runs on any thread.
fn call<T>(work: impl FnOnce(Python) -> PyResult<T>) -> io::Result<T> {
    Python::attach(|py| {
        work(py).map_err(|error| {
            let text = error.to_string();
            if !error.is_instance_of::<PyException>(py) {
                // Its frames may hold lent memory.
                error.set_traceback(py, None);
                EXIT.set(Some(error));
            }
            io::Error::other(text.split("\nException raised from").next().unwrap_or_default())
        })
    })
}

/// With a `listener`, this is the store's server, and its own first client.
pub fn open_store(address: SocketAddr, listener: Option<TcpListener>) -> io::Result<PythonStore> {
    let args = (address.ip().to_string(), address.port(), listener.map(IntoRawFd::into_raw_fd));
    call(|py| Ok(py.import(GLOO)?.call_method1("Store", args)?.unbind())).map(PythonStore)
}

impl Network for TorchDistributed {
    fn open_store(
        &self,
        address: SocketAddr,
        listener: Option<TcpListener>,
    ) -> io::Result<Box<dyn Store>> {
        Ok(Box::new(open_store(address, listener)?))
    }
}

impl Store for PythonStore {
    fn set(&self, key: &str, value: &str) -> io::Result<()> {
        call(|py| self.0.call_method1(py, "set", (key, value)).map(drop))
    }

    fn get(&self, key: &str) -> io::Result<Option<String>> {
        call(|py| self.0.bind(py).call_method1("get", (key,))?.extract())
    }

    fn connect(
        &self,
        prefix: &str,
        peer: usize,
        count: usize,
        address: IpAddr,
    ) -> io::Result<Box<dyn Wire>> {
        let args = (prefix, peer, count, address.to_string());
        let (gloo, for_ever, sum_options) =
            call(|py| self.0.bind(py).call_method1("connect", args)?.extract())?;
        Ok(Box::new(PythonWire { gloo: Arc::new(gloo), for_ever, sum_options }))
    }
}

impl Wire for PythonWire {
    fn exchange(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> io::Result<()> {
        call(|py| {
            let message = |(peer, data, length): (usize, *const u8, usize)| {
                // SAFETY: every message is waited for below, and Gloo writes only to those that it
                // receives. After an error, it lets go of a dropped message.
                Ok((peer, unsafe { lend(py, data, length, DType::U8) }?))
            };
            let outgoing = sends.iter().map(|(peer, bytes)| (*peer, bytes.as_ptr(), bytes.len()));
            let incoming = (receives.iter_mut())
                .map(|(peer, room)| (*peer, room.as_mut_ptr().cast_const(), room.len()));
            let outgoing = outgoing.map(message).collect::<PyResult<Vec<_>>>()?;
            let incoming = incoming.map(message).collect::<PyResult<Vec<_>>>()?;
            let mut works = Vec::new();
            for (method, messages) in [("recv", incoming), ("send", outgoing)] {
                for (peer, tensor) in messages {
                    works.push(self.gloo.call_method1(py, method, (vec![tensor], peer, 0))?);
                }
            }
            works
                .iter()
                .try_for_each(|work| work.call_method1(py, "wait", (&self.for_ever,)).map(drop))
        })
    }

    fn sum(&mut self, dtype: DType, values: &mut [u8]) -> io::Result<()> {
        call(|py| {
            // SAFETY: the sum is waited for, and Gloo does not touch the tensor after it.
            let values = unsafe { lend(py, values.as_mut_ptr(), values.len(), dtype) }?;
            let work =
                self.gloo.call_method1(py, "allreduce", (vec![values], &self.sum_options))?;
            work.call_method0(py, "wait").map(drop)
        })
    }

    fn cutter(&self) -> Cutter {
        let gloo = Arc::clone(&self.gloo);
        let cut = move |py: Python| py.import(GLOO)?.call_method1("cut", (&*gloo,)).map(drop);
        Box::new(|| drop(call(cut)))
    }
}

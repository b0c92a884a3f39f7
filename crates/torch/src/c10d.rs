//! The network library: c10d's TCP store and Gloo.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::IntoRawFd;
use std::ptr;
use std::sync::Arc;

use isotrain_comm::{Cutter, DType, Network, Store, Wire};
use tch::Kind;

#[repr(C)]
struct Message {
    peer: c_int,
    bytes: *mut c_void,
    length: i64,
}

unsafe extern "C" {
    fn isotrain_store_open(
        host: *const c_char,
        port: u16,
        listener: c_int,
        store: *mut *mut c_void,
    ) -> *const c_char;
    fn isotrain_store_close(store: *mut c_void);
    fn isotrain_store_set(
        store: *const c_void,
        key: *const c_char,
        value: *const c_char,
    ) -> *const c_char;
    fn isotrain_store_get(
        store: *const c_void,
        key: *const c_char,
        value: *mut *const c_char,
    ) -> *const c_char;
    fn isotrain_gloo_open(
        store: *const c_void,
        prefix: *const c_char,
        peer: c_int,
        count: c_int,
        address: *const c_char,
        backend: *mut *mut c_void,
    ) -> *const c_char;
    pub(crate) fn isotrain_backend_close(backend: *mut c_void);
    fn isotrain_exchange(
        backend: *const c_void,
        messages: *const Message,
        count: usize,
        receives: usize,
    ) -> *const c_char;
    fn isotrain_time_out(backend: *const c_void, peer: c_int) -> *const c_char;
    fn isotrain_native_sum(
        backend: *const c_void,
        values: *mut c_void,
        count: i64,
        kind: c_int,
    ) -> *const c_char;
}

/// Connects hosts as PyTorch does, and so works with torchrun's store.
#[derive(Debug)]
pub struct C10d;

pub(crate) struct TcpStore(pub *mut c_void);

struct Backend(*mut c_void);

struct Gloo {
    backend: Arc<Backend>,
    peer: usize,
    count: usize,
}

// SAFETY: each owns its C++ object, which is tied to no thread.
unsafe impl Send for TcpStore {}
// SAFETY: as above.
unsafe impl Send for Backend {}
// SAFETY: Gloo locks each connection, so several threads may send and receive.
unsafe impl Sync for Backend {}

/// # Safety
///
/// As for [`checked`](crate::tensor::checked).
unsafe fn checked(message: *const c_char) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { crate::tensor::checked(message) }.map_err(|error| io::Error::other(error.to_string()))
}

/// With a `listener`, this is the store's server, and its own first client.
pub(crate) fn open(address: SocketAddr, listener: Option<TcpListener>) -> io::Result<TcpStore> {
    let (host, mut store) = (CString::new(address.ip().to_string())?, ptr::null_mut());
    let listener = listener.map_or(-1, IntoRawFd::into_raw_fd);
    // SAFETY: `host` outlives the call, and the descriptor is handed over.
    unsafe { checked(isotrain_store_open(host.as_ptr(), address.port(), listener, &mut store)) }?;
    Ok(TcpStore(store))
}

impl Network for C10d {
    fn open_store(
        &self,
        address: SocketAddr,
        listener: Option<TcpListener>,
    ) -> io::Result<Box<dyn Store>> {
        Ok(Box::new(open(address, listener)?))
    }
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &str) -> io::Result<()> {
        let (key, value) = (CString::new(key)?, CString::new(value)?);
        // SAFETY: the store is live, and the strings outlive the call.
        unsafe { checked(isotrain_store_set(self.0, key.as_ptr(), value.as_ptr())) }
    }

    fn get(&self, key: &str) -> io::Result<Option<String>> {
        let (key, mut value) = (CString::new(key)?, ptr::null());
        // SAFETY: as above. A value that is not null is a C string, and is copied at once.
        unsafe {
            checked(isotrain_store_get(self.0, key.as_ptr(), &mut value))?;
            Ok((!value.is_null()).then(|| CStr::from_ptr(value).to_string_lossy().into()))
        }
    }

    fn connect(
        &self,
        prefix: &str,
        peer: usize,
        count: usize,
        address: IpAddr,
    ) -> io::Result<Box<dyn Wire>> {
        let (prefix, address) = (CString::new(prefix)?, CString::new(address.to_string())?);
        let ([own, all], mut backend) =
            ([peer, count].map(|number| number as c_int), ptr::null_mut());
        // SAFETY: as above. Gloo checks that the peer is one of the count.
        unsafe {
            checked(isotrain_gloo_open(
                self.0,
                prefix.as_ptr(),
                own,
                all,
                address.as_ptr(),
                &mut backend,
            ))
        }?;
        Ok(Box::new(Gloo { backend: Arc::new(Backend(backend)), peer, count }))
    }
}

impl Wire for Gloo {
    fn exchange(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> io::Result<()> {
        let incoming =
            receives.iter_mut().map(|(peer, room)| (*peer, room.as_mut_ptr(), room.len()));
        let outgoing =
            sends.iter().map(|(peer, bytes)| (*peer, bytes.as_ptr().cast_mut(), bytes.len()));
        let message = |(peer, bytes, length): (usize, *mut u8, usize)| match peer < self.count
            && peer != self.peer
        {
            true => Ok(Message { peer: peer as c_int, bytes: bytes.cast(), length: length as i64 }),
            false => Err(io::Error::other(format!("there is no other peer {peer}"))),
        };
        let messages = incoming.chain(outgoing).map(message).collect::<io::Result<Vec<_>>>()?;
        // SAFETY: the slices are borrowed for the call, and only those to receive are written.
        // Gloo lets go of a buffer before its work is destroyed, also after an error.
        unsafe {
            checked(isotrain_exchange(
                self.backend.0,
                messages.as_ptr(),
                messages.len(),
                receives.len(),
            ))
        }
    }

    fn sum(&mut self, dtype: DType, values: &mut [u8]) -> io::Result<()> {
        // The numbers of `c10::ScalarType`.
        let kind = match dtype {
            _ if !values.as_ptr().addr().is_multiple_of(dtype.size()) => {
                return Err(io::Error::other("the values are not aligned"));
            }
            DType::F16 => Kind::Half,
            DType::F32 => Kind::Float,
            DType::F64 => Kind::Double,
            DType::BF16 => Kind::BFloat16,
            other => return Err(io::Error::other(format!("{other} is no floating-point type"))),
        };
        let kind = crate::tensor::scalar_type(kind).map_err(io::Error::other)?;
        let count = (values.len() / dtype.size()) as i64;
        // SAFETY: the slice is aligned, holds `count` values, and is borrowed until the work ends.
        unsafe {
            checked(isotrain_native_sum(self.backend.0, values.as_mut_ptr().cast(), count, kind))
        }
    }

    fn cutter(&self) -> Cutter {
        let (backend, own, count) = (Arc::clone(&self.backend), self.peer, self.count);
        // A connection that has failed already gives its error at once, and closes no other.
        Box::new(move || {
            for peer in (0..count).filter(|&peer| peer != own) {
                // SAFETY: the back end is live, and has that peer.
                let _ = unsafe { checked(isotrain_time_out(backend.0, peer as c_int)) };
            }
        })
    }
}

impl Drop for TcpStore {
    fn drop(&mut self) {
        // SAFETY: this value owns the store, which a back end shares by a count of its own.
        unsafe { isotrain_store_close(self.0) }
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        // SAFETY: this value owns the back end, and no work is in flight.
        unsafe { isotrain_backend_close(self.0) }
    }
}

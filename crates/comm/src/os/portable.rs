//! The functions of `linux`, which describes them.

use std::fs::File;
use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::process::Signal;

pub(crate) const SHARES_MEMORY: bool = false;

/// A file that goes with its last user, and a path by which this process can open it again.
pub fn unnamed_file() -> io::Result<(File, PathBuf)> {
    let file = tempfile::tempfile()?;
    let path = format!("/dev/fd/{}", file.as_raw_fd());
    Ok((file, path.into()))
}

pub(crate) fn machine() -> String {
    format!("process {}", std::process::id())
}

pub(crate) fn sleep_on(word: &AtomicU32, value: u32, time: Duration) -> bool {
    let began = Instant::now();
    while word.load(Ordering::SeqCst) == value {
        if began.elapsed() >= time {
            return true;
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    false
}

pub(crate) fn wake_all(_: &AtomicU32) {}

/// The lifeline still ends a rank that is running.
pub(crate) fn on_parents_death(_: Signal) -> io::Result<()> {
    Ok(())
}

/// The probes are a tenth of the limit apart.
pub(crate) fn give_up_after(socket: &TcpStream, _: Duration) -> io::Result<()> {
    Ok(rustix::net::sockopt::set_tcp_keepcnt(socket, 9)?)
}

fn needs_gloo() -> io::Error {
    io::Error::other("ranks share memory only on Linux: use --backend gloo, and set MASTER_ADDR")
}

pub(crate) fn listen_for(_: &str) -> io::Result<UnixListener> {
    Err(needs_gloo())
}

pub(crate) fn connect_to(_: &str) -> io::Result<UnixStream> {
    Err(needs_gloo())
}

pub(crate) fn is_own_users(_: &UnixStream) -> io::Result<bool> {
    Err(needs_gloo())
}

use std::fs::File;
use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::fs::{MemfdFlags, Mode, fchmod, memfd_create};
use rustix::net::sockopt;
use rustix::process::{Signal, geteuid, set_parent_process_death_signal};
use rustix::thread::futex;

pub(crate) const SHARES_MEMORY: bool = true;

/// A file that goes with its last user, and a path by which this user's processes can open it
/// while this one has it open. Outside Linux, only this one can.
pub fn unnamed_file() -> io::Result<(File, PathBuf)> {
    let file = memfd_create("isotrain", MemfdFlags::CLOEXEC)?;
    fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    Ok((file.into(), path.into()))
}

/// Equal for processes that can open each other's unnamed files, and reach the same networks.
pub(crate) fn machine() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let spaces = ["pid", "net"]
        .map(|kind| std::fs::read_link(format!("/proc/self/ns/{kind}")).unwrap_or_default());
    format!("{} {spaces:?} {}", boot.trim(), geteuid().as_raw())
}

/// Sleeps while `word` is `value`, for at most `time`. Returns whether that time ran out.
pub(crate) fn sleep_on(word: &AtomicU32, value: u32, time: Duration) -> bool {
    let time = time.try_into().unwrap_or_default();
    futex::wait(word, futex::Flags::empty(), value, Some(&time)) == Err(rustix::io::Errno::TIMEDOUT)
}

pub(crate) fn wake_all(word: &AtomicU32) {
    // A failure only costs the sleepers the rest of their time.
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

pub(crate) fn on_parents_death(signal: Signal) -> io::Result<()> {
    Ok(set_parent_process_death_signal(Some(signal))?)
}

pub(crate) fn give_up_after(socket: &TcpStream, limit: Duration) -> io::Result<()> {
    let millis = limit.as_millis().clamp(1000, i32::MAX as u128) as u32;
    Ok(sockopt::set_tcp_user_timeout(socket, millis)?)
}

fn socket_name(job: &str) -> io::Result<SocketAddr> {
    let job = &job[..job.floor_char_boundary(80)];
    SocketAddr::from_abstract_name(format!("isotrain {} {job}", geteuid().as_raw()))
}

pub(crate) fn listen_for(job: &str) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&socket_name(job)?)
}

pub(crate) fn connect_to(job: &str) -> io::Result<UnixStream> {
    UnixStream::connect_addr(&socket_name(job)?)
}

/// A socket without a file has no permissions either.
pub(crate) fn is_own_users(socket: &UnixStream) -> io::Result<bool> {
    Ok(sockopt::socket_peercred(socket)?.uid == geteuid())
}

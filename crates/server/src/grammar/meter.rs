//! Pauses a worker after each slice of CPU time, to tell the server what it has taken.
//!
//! Touching memory takes time, so this bounds that too. The handler runs in the midst of anything, `malloc` included, so
//! it uses only atomics and system calls.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize};
use std::time::Duration;
use std::{mem, ptr};

use super::message::PAUSED;

pub(super) const SLICE: Duration = Duration::from_millis(10);

static SOCKET: AtomicI32 = AtomicI32::new(-1);
/// Otherwise a message is passing, and the socket is not the handler's to use.
static IS_WORKING: AtomicBool = AtomicBool::new(false);
static SLICES: AtomicU32 = AtomicU32::new(0);
/// What the process shares with the one that it was forked from.
static INHERITED_KIB: AtomicUsize = AtomicUsize::new(0);

/// For a process with one thread, which keeps `socket` open until it ends.
pub(super) fn start(socket: &UnixStream) {
    SOCKET.store(socket.as_raw_fd(), SeqCst);
    INHERITED_KIB.store(peak_kib(), SeqCst);
    let slice = libc::timeval { tv_sec: 0, tv_usec: SLICE.as_micros() as _ };
    // SAFETY: the handler is async-signal-safe. These calls fail only for an invalid signal or time.
    unsafe {
        libc::signal(libc::SIGPROF, pause as extern "C" fn(libc::c_int) as libc::sighandler_t);
        libc::setitimer(libc::ITIMER_PROF, &libc::itimerval { it_interval: slice, it_value: slice }, ptr::null_mut());
    }
}

pub(super) fn run<T>(work: impl FnOnce() -> T) -> T {
    SLICES.store(0, SeqCst);
    IS_WORKING.store(true, SeqCst);
    let result = work();
    IS_WORKING.store(false, SeqCst);
    result
}

/// The CPU time of the work that is running.
pub(super) fn elapsed() -> Duration {
    SLICE * SLICES.load(SeqCst)
}

extern "C" fn pause(_signal: libc::c_int) {
    if !IS_WORKING.load(SeqCst) {
        return;
    }
    SLICES.fetch_add(1, SeqCst);
    let report = [PAUSED, peak_kib().saturating_sub(INHERITED_KIB.load(SeqCst)) as u32].map(u32::to_be_bytes);
    let socket = SOCKET.load(SeqCst);
    // SAFETY: each pointer is to as many bytes as are named.
    unsafe {
        if libc::write(socket, report.as_ptr().cast(), 8) != 8 || libc::read(socket, [0u8].as_mut_ptr().cast(), 1) != 1
        {
            libc::_exit(0);
        }
    }
}

fn peak_kib() -> usize {
    // SAFETY: zeros are a valid `rusage`, and the pointer is to one.
    let usage = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    usage.ru_maxrss as usize / if cfg!(target_vendor = "apple") { 1024 } else { 1 }
}

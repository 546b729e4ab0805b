//! SIGTERM and SIGINT, as a stream.
//!
//! They are blocked and waited for, not handled: NVRTC puts in a handler of its own while it compiles, which ends the
//! process, and restores ours with other flags. A blocked signal also reaches a container's first process.

use std::mem::MaybeUninit;

use anyhow::Result;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

pub(super) struct StopSignals(UnboundedReceiver<()>);

impl StopSignals {
    /// Call it before any thread starts, since threads inherit what is blocked.
    pub(super) fn catch() -> Result<Self> {
        let mut signals = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initialises the set. These calls fail only for an invalid signal or operation.
        let signals = unsafe {
            libc::sigemptyset(signals.as_mut_ptr());
            libc::sigaddset(signals.as_mut_ptr(), libc::SIGTERM);
            libc::sigaddset(signals.as_mut_ptr(), libc::SIGINT);
            libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
            signals.assume_init()
        };
        let (sender, receiver) = unbounded_channel();
        std::thread::Builder::new().name("signals".into()).spawn(move || {
            // SAFETY: both pointers are to live values.
            while unsafe { libc::sigwait(&signals, &mut 0) } != 0 || sender.send(()).is_ok() {}
        })?;
        Ok(Self(receiver))
    }

    pub(super) async fn next(&mut self) {
        self.0.recv().await;
    }
}

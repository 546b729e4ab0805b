//! Where the log's lines go. A stderr that is closed, full or unread costs lines, and never a request.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder};

const QUEUED_LINES: usize = 1024;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

static QUEUE: OnceLock<NonBlocking> = OnceLock::new();
/// Once set, the only thread whose lines are written.
static LAST_SPEAKER: Mutex<Option<ThreadId>> = Mutex::new(None);
static LOGGED: AtomicU64 = AtomicU64::new(0);
static WRITTEN: AtomicU64 = AtomicU64::new(0);
static REFUSED: AtomicU64 = AtomicU64::new(0);

/// Takes one line in each write.
pub(super) struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // Held while the line is written, so that none slips in after `silence_other_threads`.
        let speaker = LAST_SPEAKER.lock().unwrap_or_else(PoisonError::into_inner);
        if speaker.is_some_and(|speaker| speaker != thread::current().id()) {
            return Ok(line.len());
        }
        LOGGED.fetch_add(1, Ordering::Relaxed);
        match QUEUE.get() {
            Some(queue) => queue.clone().write(line),
            None => CountingStderr.write(line),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reports no error, since the libraries would print it to stderr, and panic.
struct CountingStderr;

impl Write for CountingStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let count = if io::stderr().write_all(line).is_ok() { &WRITTEN } else { &REFUSED };
        count.fetch_add(1, Ordering::Relaxed);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// From now on a thread of its own writes the lines, and those that find its queue full are dropped.
pub(crate) fn stop_blocking() {
    QUEUE.get_or_init(|| {
        let builder = NonBlockingBuilder::default().lossy(true).buffered_lines_limit(QUEUED_LINES);
        let (queue, guard) = builder.thread_name("log").finish(CountingStderr);
        // Dropping the guard can itself block on stderr, so `drain` does its job.
        std::mem::forget(guard);
        queue
    });
}

/// Makes this thread's next lines the log's last, though other threads run until the process ends.
pub(super) fn silence_other_threads() {
    LAST_SPEAKER.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(thread::current().id());
}

pub(crate) fn dropped_lines() -> u64 {
    REFUSED.load(Ordering::Relaxed) + QUEUE.get().map_or(0, |queue| queue.error_counter().dropped_lines() as u64)
}

/// Gives the lines logged so far a short time to be written.
pub(crate) fn drain() {
    let logged = LOGGED.load(Ordering::Relaxed);
    let deadline = Instant::now() + DRAIN_TIMEOUT;
    while WRITTEN.load(Ordering::Relaxed) + dropped_lines() < logged && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
}

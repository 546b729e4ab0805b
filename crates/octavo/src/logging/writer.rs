//! Where the log's lines go. A stderr that is closed, full or unread costs lines, and never a request.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder};

const QUEUED_LINES: usize = 1024;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

static QUEUE: OnceLock<NonBlocking> = OnceLock::new();
static LOGGED: AtomicU64 = AtomicU64::new(0);
static WRITTEN: AtomicU64 = AtomicU64::new(0);
static REFUSED: AtomicU64 = AtomicU64::new(0);

/// Takes one line in each write.
pub(super) struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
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

pub(crate) fn dropped_lines() -> u64 {
    REFUSED.load(Ordering::Relaxed) + QUEUE.get().map_or(0, |queue| queue.error_counter().dropped_lines() as u64)
}

/// Gives the lines logged so far a short time to be written.
pub(crate) fn drain() {
    let logged = LOGGED.load(Ordering::Relaxed);
    let deadline = Instant::now() + DRAIN_TIMEOUT;
    while WRITTEN.load(Ordering::Relaxed) + dropped_lines() < logged && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}

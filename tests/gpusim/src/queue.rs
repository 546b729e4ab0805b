//! Streams. Work runs as late as is legal, when something waits for it, so that a missing wait gives a wrong answer.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use crate::error::{Code, Error, Result};
use crate::machine::KernelCall;

/// A kernel's fault. As on a real device, no more work runs and every later call returns it.
pub(crate) static FAULT: OnceLock<Code> = OnceLock::new();

static STREAMS: Mutex<Vec<Weak<Stream>>> = Mutex::new(Vec::new());

#[derive(Clone)]
pub(crate) enum Work {
    Fill {
        to: u64,
        byte: u8,
        size: usize,
    },
    Copy {
        to: u64,
        from: u64,
        size: usize,
    },
    /// From pageable memory, which is read at submission.
    Write {
        to: u64,
        bytes: Arc<[u8]>,
    },
    Kernel(KernelCall),
    /// A library's kernel, done by the host.
    Call(Arc<dyn Fn() -> Result + Send + Sync>),
    /// Lets no kernel overlap it, and notes the time.
    Reach(Arc<OnceLock<Instant>>),
    WaitFor(Mark),
}

/// A place in a stream.
#[derive(Clone)]
pub(crate) struct Mark {
    stream: Arc<Stream>,
    reached: Arc<OnceLock<Instant>>,
}

impl Mark {
    /// Runs the stream up to here. There is no time if a kernel has faulted.
    pub(crate) fn wait(&self) -> Option<Instant> {
        while self.reached.get().is_none() && self.stream.advance(|| self.reached.get().is_none()) {}
        self.reached.get().copied()
    }
}

#[derive(Default)]
pub(crate) struct Stream {
    queue: Mutex<VecDeque<Work>>,
    /// Locked while work runs. Holds the oldest launch that a dependent launch could overlap, if it came next.
    overlap: Mutex<Option<u32>>,
    pub capture: Mutex<Option<Vec<Work>>>,
}

impl Stream {
    pub(crate) fn new() -> Arc<Self> {
        let stream = Arc::default();
        let mut streams = STREAMS.lock().unwrap();
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&stream));
        stream
    }

    pub(crate) fn all() -> Vec<Arc<Self>> {
        STREAMS.lock().unwrap().iter().filter_map(Weak::upgrade).collect()
    }

    /// # Safety
    /// The ranges of a copy or a fill must stay valid for as long as it can run.
    pub(crate) unsafe fn submit(&self, work: Work) {
        match &mut *self.capture.lock().unwrap() {
            Some(graph) => graph.push(work),
            None => self.queue.lock().unwrap().push_back(work),
        }
    }

    pub(crate) fn queued(&self) -> usize {
        self.queue.lock().unwrap().len()
    }

    pub(crate) fn mark(self: &Arc<Self>) -> Mark {
        let mark = Mark { stream: self.clone(), reached: Arc::default() };
        self.queue.lock().unwrap().push_back(Work::Reach(mark.reached.clone()));
        mark
    }

    /// Runs the next piece of work, if there is any and it is still wanted once no other thread is running some.
    fn advance(&self, is_wanted: impl Fn() -> bool) -> bool {
        let mut overlap = self.overlap.lock().unwrap();
        let Some(work) = self.queue.lock().unwrap().pop_front_if(|_| is_wanted() && FAULT.get().is_none()) else {
            return false;
        };
        let earlier = overlap.take();
        let fail = |fault: Box<Error>| _ = FAULT.get_or_init(|| (eprintln!("gpusim: {}", fault.message), fault.code).1);
        match work {
            // SAFETY: the submitter vouched for the range.
            Work::Fill { to, byte, size } => unsafe { (to as *mut u8).write_bytes(byte, size) },
            // SAFETY: as above.
            Work::Copy { to, from, size } => unsafe { (to as *mut u8).copy_from(from as *const u8, size) },
            // SAFETY: as above.
            Work::Write { to, bytes } => unsafe { (to as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) },
            Work::Reach(time) => _ = time.set(Instant::now()),
            Work::WaitFor(mark) => _ = mark.wait(),
            Work::Kernel(call) => match call.run(earlier) {
                Ok(oldest) => *overlap = Some(oldest),
                Err(fault) => fail(fault),
            },
            Work::Call(call) => call().unwrap_or_else(fail),
        }
        true
    }

    /// A kernel that spins may be waiting for one in another stream, so each idle stream gets a thread to run it.
    pub(crate) fn start_idle_streams() {
        for stream in Self::all() {
            if stream.overlap.try_lock().is_ok() && !stream.queue.lock().unwrap().is_empty() {
                std::thread::spawn(move || stream.advance(|| true));
            }
        }
    }
}

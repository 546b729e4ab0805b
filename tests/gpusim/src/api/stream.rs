//! Streams, events and graphs. Work runs on the caller's thread as soon as it is submitted.

use std::cell::Cell;
use std::sync::Mutex;
use std::time::Instant;

use super::FAULT;
use super::device::require_context;
use super::kernels::KernelCall;
use crate::error::{Result, fail, require};

#[derive(Clone)]
pub(crate) enum Work {
    Fill { to: u64, byte: u8, size: usize },
    Copy { to: u64, from: u64, size: usize },
    Kernel(KernelCall),
}

type Graph = Vec<Work>;

#[derive(Default)]
pub(crate) struct Stream(Mutex<StreamState>);

#[derive(Default)]
struct StreamState {
    capture: Option<Graph>,
    /// The oldest launch that a dependent launch could overlap, if it came next.
    overlap: Option<u32>,
}

type Event = Mutex<Option<Instant>>;

thread_local! {
    static IS_CAPTURING: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn require_no_capture() -> Result {
    require!(!IS_CAPTURING.get(), STREAM_CAPTURE_UNSUPPORTED, "this thread is capturing a graph");
    Ok(())
}

impl Stream {
    /// # Safety
    /// The ranges of a copy or a fill must stay valid for as long as it can run.
    pub(super) unsafe fn submit(&self, work: Work) -> Result {
        let mut state = self.0.lock().unwrap();
        if let Some(graph) = &mut state.capture {
            graph.push(work);
            return Ok(());
        }
        let overlap = state.overlap.take();
        match work {
            // SAFETY: the caller vouches for the range.
            Work::Fill { to, byte, size } => unsafe { (to as *mut u8).write_bytes(byte, size) },
            // SAFETY: the caller vouches for the ranges.
            Work::Copy { to, from, size } => unsafe { (to as *mut u8).copy_from(from as *const u8, size) },
            Work::Kernel(call) => match call.run(overlap) {
                Ok(overlap) => state.overlap = Some(overlap),
                // The launch itself succeeds, and the next call reports the fault.
                Err(fault) if FAULT.set(fault.code).is_ok() => eprintln!("gpusim: {}", fault.message),
                Err(_) => {}
            },
        }
        Ok(())
    }

    /// Whatever comes next waits for all earlier kernels to end.
    fn drain(&self) -> Result {
        let mut state = self.0.lock().unwrap();
        require!(state.capture.is_none(), STREAM_CAPTURE_UNSUPPORTED, "the stream is being captured");
        state.overlap = None;
        Ok(())
    }
}

fn handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

driver_calls! {
    fn cuStreamCreate(stream: &mut *mut Stream, _flags: u32) {
        require_context()?;
        *stream = handle(Stream::default());
    }

    fn cuStreamDestroy_v2(stream: Box<Stream>) {
        drop(stream);
    }

    fn cuStreamSynchronize(stream: &Stream) {
        stream.drain()?;
    }

    fn cuStreamWaitEvent(stream: &Stream, _event: &Event, _flags: u32) {
        stream.drain()?;
    }

    fn cuEventCreate(event: &mut *mut Event, _flags: u32) {
        require_context()?;
        *event = handle(Event::default());
    }

    fn cuEventDestroy_v2(event: Box<Event>) {
        drop(event);
    }

    fn cuEventRecord(event: &Event, stream: &Stream) {
        stream.drain()?;
        *event.lock().unwrap() = Some(Instant::now());
    }

    fn cuEventQuery(_event: &Event) {}

    fn cuEventSynchronize(_event: &Event) {}

    /// The time that the simulation took, which says nothing of a GPU.
    fn cuEventElapsedTime_v2(milliseconds: &mut f32, start: &Event, end: &Event) {
        let [Some(start), Some(end)] = [start, end].map(|event| *event.lock().unwrap()) else {
            fail!(INVALID_VALUE, "an event has not been recorded")
        };
        *milliseconds = 1e3 * end.duration_since(start).as_secs_f32();
    }

    fn cuStreamBeginCapture_v2(stream: &Stream, _mode: u32) {
        stream.drain()?;
        stream.0.lock().unwrap().capture = Some(Graph::new());
        IS_CAPTURING.set(true);
    }

    fn cuStreamEndCapture(stream: &Stream, graph: &mut *mut Graph) {
        let Some(captured) = stream.0.lock().unwrap().capture.take() else {
            fail!(INVALID_VALUE, "the stream is not being captured")
        };
        IS_CAPTURING.set(false);
        *graph = handle(captured);
    }

    fn cuGraphInstantiateWithFlags(runnable: &mut *mut Graph, graph: &Graph, _flags: u64) {
        *runnable = handle(graph.clone());
    }

    fn cuGraphUpload(_runnable: &Graph, _stream: &Stream) {}

    fn cuGraphLaunch(runnable: &Graph, stream: &Stream) {
        stream.drain()?;
        for work in runnable.iter().take_while(|_| FAULT.get().is_none()) {
            stream.submit(work.clone())?;
        }
        stream.drain()?;
    }

    fn cuGraphDestroy(graph: Box<Graph>) {
        drop(graph);
    }

    fn cuGraphExecDestroy(runnable: Box<Graph>) {
        drop(runnable);
    }
}

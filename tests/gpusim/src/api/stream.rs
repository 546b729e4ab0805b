//! Streams, events and graphs.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use super::device::require_context;
use crate::error::{Result, fail, require};
use crate::queue::{Mark, Stream, Work};

type Graph = Vec<Work>;
type Event = Mutex<Option<Mark>>;

thread_local! {
    static IS_CAPTURING: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn require_no_capture() -> Result {
    require!(!IS_CAPTURING.get(), STREAM_CAPTURE_UNSUPPORTED, "this thread is capturing a graph");
    Ok(())
}

fn recorded(event: &Event) -> Option<Mark> {
    event.lock().unwrap().clone()
}

fn handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

driver_calls! {
    fn cuStreamCreate(stream: &mut *mut Arc<Stream>, _flags: u32) {
        require_context()?;
        *stream = handle(Stream::new());
    }

    fn cuStreamDestroy_v2(stream: *mut Arc<Stream>) {
        Box::from_raw(stream).mark().wait();
    }

    fn cuStreamSynchronize(stream: &Arc<Stream>) {
        require_no_capture()?;
        stream.mark().wait();
    }

    fn cuStreamWaitEvent(stream: &Arc<Stream>, event: &Event, _flags: u32) {
        require_no_capture()?;
        if let Some(mark) = recorded(event) {
            stream.submit(Work::WaitFor(mark));
        }
    }

    fn cuEventCreate(event: &mut *mut Event, _flags: u32) {
        require_context()?;
        *event = handle(Event::default());
    }

    fn cuEventDestroy_v2(event: Box<Event>) {
        drop(event);
    }

    fn cuEventRecord(event: &Event, stream: &Arc<Stream>) {
        require_no_capture()?;
        *event.lock().unwrap() = Some(stream.mark());
    }

    /// Asking is waiting: the answer is never "not ready".
    fn cuEventQuery(event: &Event) {
        require!(!super::nccl::IS_STUCK.load(std::sync::atomic::Ordering::Relaxed), NOT_READY, "");
        recorded(event).as_ref().map(Mark::wait);
    }

    /// The time that the simulation took, which says nothing of a GPU.
    fn cuEventElapsedTime_v2(milliseconds: &mut f32, start: &Event, end: &Event) {
        let [Some(start), Some(end)] = [start, end].map(|event| recorded(event)?.wait()) else {
            fail!(INVALID_VALUE, "an event has not been recorded")
        };
        *milliseconds = 1e3 * end.duration_since(start).as_secs_f32();
    }

    fn cuStreamBeginCapture_v2(stream: &Arc<Stream>, _mode: u32) {
        require_no_capture()?;
        *stream.capture.lock().unwrap() = Some(Graph::new());
        IS_CAPTURING.set(true);
    }

    fn cuStreamEndCapture(stream: &Arc<Stream>, graph: &mut *mut Graph) {
        let Some(captured) = stream.capture.lock().unwrap().take() else {
            fail!(INVALID_VALUE, "the stream is not being captured")
        };
        IS_CAPTURING.set(false);
        *graph = handle(captured);
    }

    fn cuGraphInstantiateWithFlags(runnable: &mut *mut Graph, graph: &Graph, _flags: u64) {
        *runnable = handle(graph.clone());
    }

    fn cuGraphUpload(_runnable: &Graph, _stream: &Arc<Stream>) {}

    /// No kernel overlaps either end of a graph.
    fn cuGraphLaunch(runnable: &Graph, stream: &Arc<Stream>) {
        stream.mark();
        runnable.iter().for_each(|work| stream.submit(work.clone()));
        stream.mark();
    }

    fn cuGraphDestroy(graph: Box<Graph>) {
        drop(graph);
    }

    fn cuGraphExecDestroy(runnable: Box<Graph>) {
        drop(runnable);
    }
}

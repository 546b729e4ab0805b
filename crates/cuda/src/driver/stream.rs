//! Streams, copies and events.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUresult};

use super::{NcclComm, Pinned, Ptr, Status, driver_version, versions};
use crate::error::{Error, Result};

/// How long [`Stream::finish`] waits. Kernels bound their own waits, so only a dead card takes this long.
const PATIENCE: Duration = Duration::from_secs(300);

/// How often a wait asks NCCL whether it can still end.
const HEALTH_INTERVAL: Duration = Duration::from_millis(200);

/// A wait has been given up. Freeing memory would wait for the same work, and so keep the error from being reported.
static HAS_STUCK_WORK: AtomicBool = AtomicBool::new(false);

pub(super) fn can_free_memory() -> bool {
    !HAS_STUCK_WORK.load(Relaxed)
}

pub(crate) struct Stream(pub(super) sys::CUstream);

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// Creates a stream on the GPU that is bound to this thread.
    pub(crate) fn new() -> Result<Self> {
        let mut stream = std::ptr::null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call writes only `stream`.
        unsafe { sys::cuStreamCreate(&mut stream, flags) }.while_doing("creating a stream")?;
        Ok(Self(stream))
    }

    pub(crate) fn fill(&self, start: Ptr, bytes: usize, byte: u8) -> Result<()> {
        // SAFETY: only device memory is touched, and the driver checks the range.
        unsafe { sys::cuMemsetD8Async(start.0, byte, bytes, self.0) }.while_doing("filling GPU memory")
    }

    /// Copies from ordinary memory, which is free again on return. May wait for the stream's earlier work.
    pub(crate) fn write<T: Pod>(&self, to: Ptr, values: &[T]) -> Result<()> {
        self.copy_in(to, bytemuck::cast_slice(values))
    }

    /// Starts to copy the first `bytes` of `from`, which must not change until the copy has ended.
    pub(crate) fn upload(&self, to: Ptr, from: &Pinned, bytes: usize) -> Result<()> {
        self.copy_in(to, &from.as_slice()[..bytes])
    }

    fn copy_in(&self, to: Ptr, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        // SAFETY: the driver stages pageable memory before it returns, and freeing pinned memory waits for the copy.
        unsafe { sys::cuMemcpyHtoDAsync_v2(to.0, bytes.as_ptr().cast(), bytes.len(), self.0) }
            .while_doing("copying to the GPU")
    }

    /// Copies to the host, once the stream's earlier work has ended.
    pub(crate) fn read<T: Pod>(&self, from: Ptr, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        if count > 0 {
            let bytes = size_of_val(values.as_slice());
            // SAFETY: `values` is that long, and a copy to pageable memory has ended when the call returns.
            unsafe { sys::cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), from.0, bytes, self.0) }
                .while_doing("copying from the GPU")?;
        }
        Ok(values)
    }

    /// As [`Self::read`], to the front of `to`, which needs no staging.
    pub(crate) fn download<'a>(&self, from: Ptr, to: &'a mut Pinned, bytes: usize) -> Result<&'a [u8]> {
        let to = &mut to.as_mut_slice::<u8>()[..bytes];
        // SAFETY: `to` is that long, and is handed back only when the copy has ended.
        unsafe { sys::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from.0, bytes, self.0) }
            .while_doing("copying from the GPU")?;
        self.finish().map(|()| &*to)
    }

    pub(crate) fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { sys::cuEventRecord(event.0, self.0) }.while_doing("recording an event")
    }

    pub(crate) fn finish(&self) -> Result<()> {
        let event = Event::new()?;
        self.record(&event)?;
        event.wait(PATIENCE)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner; work that is still queued runs to its end.
        unsafe { sys::cuStreamDestroy_v2(self.0) };
    }
}

pub(crate) struct Event(sys::CUevent);

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}

impl Event {
    pub(crate) fn new() -> Result<Self> {
        Self::with_flags(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    pub(crate) fn timed() -> Result<Self> {
        driver_version().into_iter().try_for_each(versions::check_timers)?;
        Self::with_flags(sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(flags: sys::CUevent_flags) -> Result<Self> {
        let mut event = std::ptr::null_mut();
        // SAFETY: the call writes only `event`.
        unsafe { sys::cuEventCreate(&mut event, flags as u32) }.while_doing("creating an event")?;
        Ok(Self(event))
    }

    pub(crate) fn wait(&self, deadline: Duration) -> Result<()> {
        self.wait_with(None, deadline)
    }

    /// Waits for the event by polling, since the driver's own wait has no deadline. The work may use `nccl`.
    pub(crate) fn wait_with(&self, nccl: Option<NcclComm>, deadline: Duration) -> Result<()> {
        let action = "running kernels";
        let started = Instant::now();
        let mut next_health_check = HEALTH_INTERVAL;
        let give_up = |_: &Error| HAS_STUCK_WORK.store(true, Relaxed);
        loop {
            // SAFETY: the handle is live.
            match unsafe { sys::cuEventQuery(self.0) } {
                CUresult::CUDA_ERROR_NOT_READY if started.elapsed() > deadline => {
                    let cause = format!("the GPU gave no answer in {deadline:?}");
                    return Err(Error::Driver { action: action.into(), cause }).inspect_err(give_up);
                }
                CUresult::CUDA_ERROR_NOT_READY if started.elapsed() > next_health_check => {
                    next_health_check += HEALTH_INTERVAL;
                    nccl.iter().try_for_each(NcclComm::ensure_healthy).inspect_err(give_up)?;
                }
                CUresult::CUDA_ERROR_NOT_READY => std::thread::sleep(Duration::from_micros(20)),
                status => return status.while_doing(action),
            }
        }
    }

    /// The time between two events, which must both be [`Self::timed`] and have been reached.
    pub(crate) fn since(&self, earlier: &Self) -> Result<Duration> {
        let mut milliseconds = 0f32;
        // SAFETY: both handles are live, and the call writes only `milliseconds`.
        unsafe { sys::cuEventElapsedTime_v2(&mut milliseconds, earlier.0, self.0) }.while_doing("reading a timer")?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

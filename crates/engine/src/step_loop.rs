//! The engine's thread, its watchdog, and the state that they share with clients.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use octavo_protocol::{Capacity, DeviceError, Executor, STEPS_IN_FLIGHT};
use tokio::sync::watch;

use crate::request::Finish;
use crate::scheduler::Scheduler;

/// How long planning waits for the masks of tokens just sent. Well under a step, which is running meanwhile.
const MASK_PATIENCE: Duration = Duration::from_micros(400);

/// The watchdog's period. It also gives the device this long past the deadline to report a better error itself.
const WATCHDOG_TICK: Duration = Duration::from_millis(250);

pub(crate) struct State {
    pub(crate) scheduler: Scheduler,
    /// The answer to new requests, once the engine takes no more.
    pub(crate) refusal: Option<Finish>,
    /// The threads should end: the engine has failed, or nobody holds it.
    pub(crate) stopped: bool,
    /// When the call into the device that is now under way began.
    device_called: Option<Instant>,
}

pub(crate) struct Shared {
    /// Never held during a call into the device.
    state: Mutex<State>,
    changed: Condvar,
    pub(crate) failure: watch::Sender<Option<DeviceError>>,
}

impl Shared {
    pub(crate) fn new(capacity: Capacity) -> Self {
        let state = State { scheduler: Scheduler::new(capacity), refusal: None, stopped: false, device_called: None };
        Self { state: Mutex::new(state), changed: Condvar::new(), failure: watch::Sender::new(None) }
    }

    /// Ignores poisoning, since clients must still be told of a panic.
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and wakes the engine's thread to look at it.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.changed.notify_one();
        result
    }

    /// Fails every request, present and future. The first error is the one that is kept.
    pub(crate) fn fail(&self, error: DeviceError) {
        self.update(|state| {
            if !std::mem::replace(&mut state.stopped, true) {
                let finish = Finish::Failed(format!("the engine has stopped: {error}"));
                self.failure.send_replace(Some(error));
                state.scheduler.end_all(state.refusal.insert(finish));
            }
        });
    }

    pub(crate) fn run_steps(&self, executor: &mut dyn Executor, deadline: Duration) -> Result<(), DeviceError> {
        let mut state = self.lock();
        // When the device began the oldest step in flight: as it was submitted, or as the one before it ended.
        let mut began = Instant::now();
        while !state.stopped {
            let in_flight = state.scheduler.steps_in_flight();
            if in_flight < STEPS_IN_FLIGHT
                && let Some(step) = state.scheduler.plan()
            {
                if in_flight == 0 {
                    began = Instant::now();
                }
                (state, ()) = self.call_device(state, || executor.submit(&step))?;
            } else if in_flight > 0 {
                let outputs;
                (state, outputs) = self.call_device(state, || executor.collect(deadline))?;
                let time = began.elapsed();
                began += time;
                state.scheduler.commit(outputs, time)?;
                let masks = self.changed.wait_timeout_while(state, MASK_PATIENCE, |it| it.scheduler.expects_masks());
                (state, _) = masks.unwrap_or_else(PoisonError::into_inner);
            } else {
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
        }
        Ok(())
    }

    fn call_device<T>(
        &self,
        mut state: MutexGuard<'_, State>,
        call: impl FnOnce() -> Result<T, DeviceError>,
    ) -> Result<(MutexGuard<'_, State>, T), DeviceError> {
        state.device_called = Some(Instant::now());
        drop(state);
        let result = call()?;
        let mut state = self.lock();
        state.device_called = None;
        Ok((state, result))
    }

    /// Catches a call into the device that never returns, which the engine's own thread cannot.
    pub(crate) fn watch(&self, deadline: Duration) {
        while !self.lock().stopped {
            std::thread::sleep(WATCHDOG_TICK);
            let called = self.lock().device_called;
            if called.is_some_and(|called| called.elapsed().saturating_sub(WATCHDOG_TICK) > deadline) {
                self.fail(DeviceError(format!("the device has not answered for {deadline:?}")));
            }
        }
    }
}

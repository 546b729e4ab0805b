//! The engine's thread, its watchdog, and the state that they share with clients.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use octavo_protocol::{Capacity, DeviceError, Executor, STEPS_IN_FLIGHT, TransferId};
use tokio::sync::{Notify, watch};

use crate::EngineSettings;
use crate::request::Finish;
use crate::scheduler::Scheduler;

/// Sampling waits for masks for this share of a decode step's time, while the model runs, so the device does not idle.
const MASK_PATIENCE_SHARE: f64 = 0.75;
const SHORTEST_MASK_PATIENCE: Duration = Duration::from_micros(400);
/// It waits this much longer if no other request is held up by that.
const LONE_MASK_PATIENCE: Duration = Duration::from_millis(50);

/// How often the device is asked about its transfers while no step runs. Otherwise it is asked once for each step.
const TRANSFER_POLL: Duration = Duration::from_micros(250);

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

/// Since when each rank's oldest transfer has been that.
#[derive(Default)]
struct TransferAges(Vec<(TransferId, Instant)>);

impl TransferAges {
    fn check(&mut self, oldest: impl Iterator<Item = TransferId>, step_deadline: Duration) -> Result<(), DeviceError> {
        // Another node answers only between its steps.
        let deadline = step_deadline.saturating_mul(1 + STEPS_IN_FLIGHT as u32);
        let since = |id| self.0.iter().find(|(known, _)| *known == id).map_or_else(Instant::now, |&(_, since)| since);
        self.0 = oldest.map(|id| (id, since(id))).collect();
        if self.0.iter().any(|(_, since)| since.elapsed() > deadline) {
            return Err(DeviceError(format!("a copy between the KV cache and the host has taken over {deadline:?}")));
        }
        Ok(())
    }
}

pub(crate) struct Shared {
    /// Never held during a call into the device.
    state: Mutex<State>,
    changed: Condvar,
    /// Wakes those who wait to pin host pages.
    pub(crate) host_changed: Notify,
    pub(crate) failure: watch::Sender<Option<DeviceError>>,
}

impl Shared {
    pub(crate) fn new(capacity: Capacity, settings: &EngineSettings) -> Self {
        let mut scheduler = Scheduler::new(capacity, settings.lookup);
        if !settings.prefill_hold {
            scheduler.never_hold_prefills();
        }
        if let Some(layers) = settings.pause_after_layers {
            scheduler.pause_after_every(layers);
        }
        let state = State { scheduler, refusal: None, stopped: false, device_called: None };
        Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
            host_changed: Notify::new(),
            failure: watch::Sender::new(None),
        }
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
        let mut transfer_ages = TransferAges::default();
        let mut has_polled = false;
        let mut has_delayed = false;
        while !state.stopped {
            let in_flight = state.scheduler.steps_in_flight();
            let has_transfers = state.scheduler.oldest_transfers().next().is_some();
            if state.scheduler.masks_are_due() {
                let patience = state.scheduler.decode_time().mul_f64(MASK_PATIENCE_SHARE);
                let patience = patience.saturating_sub(began.elapsed()).max(SHORTEST_MASK_PATIENCE);
                state = self.wait_while(state, patience, Scheduler::lacks_masks);
                state = self.wait_while(state, LONE_MASK_PATIENCE, Scheduler::all_requests_lack_masks);
                let masks = state.scheduler.take_masks();
                (state, ()) = self.call_device(state, || executor.supply_masks(&masks))?;
            } else if has_transfers && !has_polled || state.scheduler.has_transfers_to_start() {
                let transfers = state.scheduler.take_transfers();
                let ends;
                (state, ends) = self.call_device(state, || executor.transfer(&transfers))?;
                state.scheduler.end_transfers(&ends)?;
                self.host_changed.notify_waiters();
                transfer_ages.check(state.scheduler.oldest_transfers(), deadline)?;
                has_polled = true;
            } else if in_flight == 1 && !has_delayed {
                let delay = state.scheduler.planning_delay().saturating_sub(began.elapsed());
                state = self.wait_while(state, delay, |_| !delay.is_zero());
                has_delayed = true;
            } else if in_flight < STEPS_IN_FLIGHT
                && let Some(step) = state.scheduler.plan()
            {
                if in_flight == 0 {
                    began = Instant::now();
                }
                (state, ()) = self.call_device(state, || executor.submit(&step))?;
            } else if state.scheduler.has_transfers_to_start() {
                // Planning has begun a load, and made no step.
            } else if in_flight > 0 {
                let outputs;
                (state, outputs) = self.call_device(state, || executor.collect(deadline))?;
                let time = began.elapsed();
                began += time;
                state.scheduler.commit(outputs, time)?;
                has_polled = false;
                has_delayed = false;
            } else if has_transfers {
                state = self.changed.wait_timeout(state, TRANSFER_POLL).unwrap_or_else(PoisonError::into_inner).0;
                has_polled = false;
            } else {
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
        }
        Ok(())
    }

    fn wait_while<'a>(
        &self,
        state: MutexGuard<'a, State>,
        patience: Duration,
        condition: impl Fn(&Scheduler) -> bool,
    ) -> MutexGuard<'a, State> {
        let waited = self.changed.wait_timeout_while(state, patience, |state| condition(&state.scheduler));
        waited.unwrap_or_else(PoisonError::into_inner).0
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

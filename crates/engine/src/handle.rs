//! What clients hold: the [`Engine`], and a [`Generation`] for each request.

use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll};
use std::thread;
use std::time::Duration;

use octavo_protocol::{Capacity, DeviceError, Executor, HostRegion};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::kv::KvEventQueue;
use crate::request::{Allowed, Event, Finish, Request};
use crate::scheduler::drafts::Lookup;
use crate::scheduler::{Sequence, SequenceKey};
use crate::stats::{Stats, StepStats};
use crate::step_loop::Shared;

#[derive(Clone, Debug)]
pub struct EngineSettings {
    pub prefix_caching: bool,
    /// Whether data-parallel ranks wait for each other's prompts.
    pub prefill_hold: bool,
    /// For tests: chunks are paused after this many layers, whatever their context and time.
    pub pause_after_layers: Option<NonZero<usize>>,
    /// A step that takes longer ends the engine.
    pub step_deadline: Duration,
    /// Takes drafts from each request's own tokens. Without it, any drafts are those of the device's MTP layer.
    pub lookup: Option<Lookup>,
    /// Where each data-parallel rank sends its KV events. Empty when they are off.
    pub kv_events: Vec<KvEventQueue>,
}

impl Default for EngineSettings {
    fn default() -> Self {
        Self {
            prefix_caching: true,
            prefill_hold: true,
            pause_after_layers: None,
            step_deadline: Duration::from_secs(60),
            lookup: None,
            kv_events: Vec::new(),
        }
    }
}

/// A handle to the engine, whose thread ends when the last handle and the last [`Generation`] are dropped.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Handle>);

pub(crate) struct Handle {
    pub(crate) shared: Arc<Shared>,
    capacity: Capacity,
    settings: EngineSettings,
    host_regions: Vec<HostRegion>,
    /// For each data-parallel rank, the line of those who wait for room in its host pool.
    pub(crate) host_lines: Vec<tokio::sync::Mutex<()>>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.shared.update(|state| state.stopped = true);
    }
}

impl Engine {
    /// Builds the executor on the engine's own thread, and blocks until that has worked, failed or panicked.
    pub fn start<E: From<DeviceError> + Send + 'static>(
        settings: EngineSettings,
        factory: impl FnOnce() -> Result<Box<dyn Executor>, E> + Send + 'static,
    ) -> Result<Self, E> {
        let deadline = settings.step_deadline;
        let (report, started) = mpsc::channel();
        spawn("engine", move || {
            let built = catch_panic::<_, E>(|| {
                let executor = factory()?;
                Ok((executor.capacity().usable()?, executor))
            });
            match built {
                Err(error) => drop(report.send(Err(error))),
                Ok((capacity, mut executor)) => {
                    let shared = Arc::new(Shared::new(capacity, &settings));
                    shared.lock().scheduler.send_kv_events_to(&settings.kv_events);
                    let host_regions = executor.host_regions();
                    let host_lines = (0..capacity.dp_ranks).map(|_| Default::default()).collect();
                    let handle = Handle { shared: shared.clone(), capacity, settings, host_regions, host_lines };
                    drop(report.send(Ok(Self(Arc::new(handle)))));
                    // Reported before the executor is dropped, since a dead device may never finish tearing down.
                    if let Err(error) = catch_panic::<_, DeviceError>(|| shared.run_steps(&mut *executor, deadline)) {
                        shared.fail(error);
                    }
                }
            }
        })?;
        let engine = started.recv().map_err(|_| DeviceError("the engine's thread ended while starting".into()))??;
        let shared = engine.0.shared.clone();
        spawn("watchdog", move || shared.watch(deadline))?;
        Ok(engine)
    }

    /// The device's capacity, with the context limited to what its KV cache can hold.
    pub fn capacity(&self) -> Capacity {
        self.0.capacity
    }

    pub fn settings(&self) -> &EngineSettings {
        &self.0.settings
    }

    pub fn host_regions(&self) -> &[HostRegion] {
        &self.0.host_regions
    }

    /// Queues a request. One that cannot be taken gets [`Event::Finished`] at once.
    pub fn submit(&self, request: Request) -> Generation {
        let Handle { shared, capacity, settings, .. } = &*self.0;
        let (sender, events) = unbounded_channel();
        let priority = request.priority;
        let dp_rank = request.dp_rank.filter(|&dp_rank| dp_rank < capacity.dp_ranks);
        let fault = fault_in_request(&request, capacity);
        let sequence = Sequence::new(request, sender, capacity, settings.prefix_caching);
        let key = shared.update(|state| {
            let key = state.scheduler.add(sequence, priority, dp_rank);
            if let Some(finish) = state.refusal.clone().or(fault.map(Finish::Failed)) {
                state.scheduler.end(key, Some(finish));
            }
            key
        });
        Generation { engine: self.clone(), key, events, finished: false }
    }

    /// Counts every request that was submitted, and every event that was sent, before the call.
    pub fn stats(&self) -> Stats {
        self.0.shared.lock().scheduler.stats()
    }

    pub fn stats_by_rank(&self) -> Vec<Stats> {
        self.0.shared.lock().scheduler.stats_by_rank().collect()
    }

    pub fn step_stats(&self) -> StepStats {
        self.0.shared.lock().scheduler.step_stats().clone()
    }

    /// Forgets every cached prefix. Running requests keep their pages.
    pub fn reset_prefix_cache(&self) {
        self.0.shared.update(|state| state.scheduler.reset_prefix_cache());
        self.0.shared.host_changed.notify_waiters();
    }

    /// Why the engine has died, if it has. Never waits for the scheduler.
    pub fn failure(&self) -> Option<DeviceError> {
        self.0.shared.failure.borrow().clone()
    }

    /// Resolves when the engine dies.
    pub async fn died(&self) -> DeviceError {
        let mut failure = self.0.shared.failure.subscribe();
        let failure = failure.wait_for(Option::is_some).await.ok().and_then(|failure| failure.clone());
        failure.expect("this handle keeps the sender alive")
    }

    /// Refuses queued and new requests, waits up to `grace` for the others to finish, and then ends them.
    pub async fn drain(&self, grace: Duration) {
        self.0.shared.update(|state| {
            state.refusal.get_or_insert(Finish::ShuttingDown);
            state.scheduler.refuse_unstarted();
        });
        let idle = async {
            while !matches!(self.stats(), Stats { running: 0, waiting: 0, .. }) {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        if tokio::time::timeout(grace, idle).await.is_err() {
            self.0.shared.update(|state| state.scheduler.end_all(&Finish::ShuttingDown));
        }
    }
}

/// One request's events. Dropping it cancels the request.
pub struct Generation {
    engine: Engine,
    key: SequenceKey,
    events: UnboundedReceiver<Event>,
    finished: bool,
}

impl Generation {
    /// The data-parallel rank that runs the request.
    pub fn dp_rank(&self) -> usize {
        self.key.dp_rank
    }

    /// The next event, or none after [`Event::Finished`]. Cancel safe.
    pub async fn recv(&mut self) -> Option<Event> {
        std::future::poll_fn(|context| self.poll_recv(context)).await
    }

    pub fn poll_recv(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        if self.finished {
            return Poll::Ready(None);
        }
        self.events.poll_recv(context).map(|event| {
            // Only a panic drops a request without a word.
            let event = event.unwrap_or_else(|| Event::Finished(Finish::Failed("the engine has stopped".into())));
            self.finished = matches!(event, Event::Finished(_));
            Some(event)
        })
    }

    /// Events that have been sent and not yet received.
    #[cfg(test)]
    pub(crate) fn backlog(&self) -> usize {
        self.events.len()
    }

    /// Answers an [`Event::MaskWanted`].
    pub fn allow(&self, allowed: Allowed) {
        let fault = fault_in_masks(&allowed, &self.engine.0.capacity);
        self.engine.0.shared.update(|state| match fault {
            None => state.scheduler.allow(self.key, allowed),
            Some(fault) => state.scheduler.end(self.key, Some(Finish::Failed(fault))),
        });
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if !self.finished {
            self.engine.0.shared.update(|state| state.scheduler.end(self.key, None));
        }
    }
}

/// A second check of what the server has checked already, since on the device it would harm every other request.
fn fault_in_request(request: &Request, capacity: &Capacity) -> Option<String> {
    let Capacity { dp_ranks, context_tokens, vocabulary, .. } = *capacity;
    let length = request.prompt.len();
    let sampling = &request.sampling;
    let mut ids = request.prompt.iter().chain(&sampling.held_back).chain(sampling.logit_bias.iter().map(|(id, _)| id));
    if !(1..=context_tokens).contains(&length) {
        Some(format!("the prompt has {length} tokens, but must have from 1 to {context_tokens}"))
    } else if let Some(id) = ids.find(|&&id| id as usize >= vocabulary) {
        Some(format!("token {id} is outside the vocabulary of {vocabulary}"))
    } else if let Some(dp_rank) = request.dp_rank.filter(|&dp_rank| dp_rank >= dp_ranks) {
        Some(format!("data-parallel rank {dp_rank} is not one of the {dp_ranks}"))
    } else {
        fault_in_masks(request.allowed.as_ref()?, capacity)
    }
}

fn fault_in_masks(allowed: &Allowed, capacity: &Capacity) -> Option<String> {
    let narrow = allowed.masks().find(|mask| mask.len() < capacity.vocabulary.div_ceil(32))?;
    Some(format!("a mask of {} words cannot cover a vocabulary of {}", narrow.len(), capacity.vocabulary))
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<(), DeviceError> {
    let spawned = thread::Builder::new().name(name.into()).spawn(body);
    spawned.map(drop).map_err(|error| DeviceError(format!("cannot start the {name} thread: {error}")))
}

fn catch_panic<T, E: From<DeviceError>>(body: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(DeviceError(format!("the engine panicked: {}", message.unwrap_or("no message"))).into())
    })
}

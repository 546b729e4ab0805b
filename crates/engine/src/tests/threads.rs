use std::sync::mpsc;
use std::time::Duration;

use octavo_protocol::{Capacity, DeviceError, Executor, RowMasks, RowOutput, Step};

use super::fake::{Fake, solo};
use super::{ROOMY, Reply, constrained, request};
use crate::{Allowed, Engine, EngineSettings, Event, Finish, Generation, Request};

/// Calls a hook before it collects each step.
struct Hooked<F>(Fake, F);

impl<F: FnMut() -> Result<(), DeviceError>> Executor for Hooked<F> {
    fn capacity(&self) -> Capacity {
        self.0.capacity()
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.0.submit(step)
    }

    fn supply_masks(&mut self, masks: &[RowMasks]) -> Result<(), DeviceError> {
        self.0.supply_masks(masks)
    }

    fn collect(&mut self, deadline: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        self.1()?;
        self.0.collect(deadline)
    }
}

fn start(capacity: Capacity) -> Result<Engine, DeviceError> {
    Engine::start(EngineSettings::default(), move || Ok(Box::new(Fake::new(capacity))))
}

fn start_hooked(settings: EngineSettings, hook: impl FnMut() -> Result<(), DeviceError> + Send + 'static) -> Engine {
    let device = Hooked(Fake::new(Capacity { max_num_seqs: 1, ..ROOMY }), hook);
    Engine::start::<DeviceError>(settings, move || Ok(Box::new(device))).unwrap()
}

/// An engine of one slot, whose steps do not end until the sender is dropped.
fn start_held(settings: EngineSettings) -> (Engine, mpsc::Sender<()>) {
    let (hold, held) = mpsc::channel();
    (start_hooked(settings, move || held.recv().or(Ok(()))), hold)
}

pub(super) async fn reply_to(mut generation: Generation) -> Reply {
    let mut reply = Reply::default();
    while let Some(event) = generation.recv().await {
        if let Some(allowed) = reply.note(event) {
            generation.allow(allowed);
        }
    }
    reply
}

async fn failure_of(generation: Generation) -> String {
    match reply_to(generation).await.finish {
        Some(Finish::Failed(why)) => why,
        other => panic!("the request ended with {other:?}"),
    }
}

async fn started(engine: &Engine, request: Request) -> Generation {
    let mut generation = engine.submit(request);
    assert_eq!(generation.recv().await, Some(Event::Started { cached_tokens: 0 }));
    generation
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_clients_get_their_solo_outputs() {
    let engine = start(Capacity { pages: 40, draft_tokens: 1, ..ROOMY }).unwrap();
    let requests =
        (0..40).map(|tag| if tag % 3 == 0 { constrained(request(tag, 20, 40)) } else { request(tag, 20, 40) });
    let clients: Vec<_> = requests.map(|it| (tokio::spawn(reply_to(engine.submit(it.clone()))), it)).collect();
    for (reply, request) in clients {
        assert_eq!(reply.await.unwrap(), solo(&request, &engine.capacity()));
    }
    assert!(engine.stats().accepted_by_position[0] > 0);
}

#[tokio::test]
async fn a_client_that_never_sends_its_mask_holds_up_no_other() {
    let engine = start(ROOMY).unwrap();
    let silent = started(&engine, constrained(request(0, 3, 9))).await;
    assert_eq!(reply_to(engine.submit(request(1, 3, 50))).await.tokens.len(), 50);
    assert_eq!(engine.step_stats().late_masks, 1);
    assert_eq!(reply_to(silent).await, solo(&constrained(request(0, 3, 9)), &ROOMY));
}

#[test]
fn a_failure_to_start_comes_back_to_the_caller() {
    let error = |factory: fn() -> _| Engine::start::<DeviceError>(EngineSettings::default(), factory).err().unwrap().0;
    assert_eq!(error(|| Err(DeviceError("no card".into()))), "no card");
    assert_eq!(error(|| panic!("warm-up broke")), "the engine panicked: warm-up broke");
    assert!(start(Capacity { pages: 0, ..ROOMY }).is_err());
    assert!(start(Capacity { step_tokens: 2, draft_tokens: 2, ..ROOMY }).is_err());
}

#[tokio::test]
async fn the_context_is_limited_to_what_the_pages_hold() {
    let engine = start(Capacity { pages: 5, draft_tokens: 1, ..ROOMY }).unwrap();
    assert_eq!(engine.capacity().context_tokens, 18);
    assert_eq!(reply_to(engine.submit(request(0, 10, usize::MAX))).await.tokens.len(), 8);
}

#[tokio::test]
async fn a_request_that_would_harm_the_device_fails_alone() {
    let engine = start(ROOMY).unwrap();
    let narrow = Request { allowed: Some(Allowed::once([].into())), ..request(0, 3, 1) };
    for bad in [request(0, 0, 1), request(0, 513, 1), Request { prompt: vec![32], ..request(0, 0, 1) }, narrow] {
        failure_of(engine.submit(bad)).await;
    }
    assert_eq!(reply_to(engine.submit(request(0, 3, 1))).await.finish, Some(Finish::Length));
}

#[tokio::test]
async fn dropping_a_generation_frees_its_place() {
    let (engine, hold) = start_held(EngineSettings::default());
    let running = started(&engine, request(0, 3, 400)).await;
    let queued = engine.submit(request(1, 7, 400));
    let load = || [engine.stats().running, engine.stats().waiting, engine.stats().waiting_tokens];
    assert_eq!(load(), [1, 1, 7]);
    drop((running, queued, hold));
    assert_eq!(load(), [0, 0, 0]);
    assert_eq!(reply_to(engine.submit(request(2, 3, 1))).await.tokens.len(), 1);
}

#[tokio::test]
async fn a_device_error_or_a_panic_fails_every_request() {
    let faults: [fn() -> _; 2] = [|| Err(DeviceError("card 3 fell off".into())), || panic!("card 3 fell off")];
    for fault in faults {
        let engine = start_hooked(EngineSettings::default(), fault);
        let running = engine.submit(request(0, 3, 9));
        let queued = engine.submit(request(1, 3, 9));
        assert!(engine.died().await.0.contains("card 3") && engine.failure().is_some());
        for generation in [running, queued, engine.submit(request(2, 3, 9))] {
            assert!(failure_of(generation).await.contains("card 3"));
        }
    }
}

#[tokio::test]
async fn a_device_that_never_answers_is_caught() {
    let (engine, _hold) =
        start_held(EngineSettings { step_deadline: Duration::from_millis(1), ..EngineSettings::default() });
    assert!(failure_of(engine.submit(request(0, 3, 9))).await.contains("has not answered"));
    assert!(engine.failure().is_some());
}

#[tokio::test]
async fn a_drain_finishes_running_requests_and_refuses_the_rest() {
    let (engine, hold) = start_held(EngineSettings::default());
    let running = started(&engine, request(0, 3, 9)).await;
    let queued = engine.submit(request(1, 3, 9));
    let clients = async {
        assert_eq!(reply_to(queued).await.finish, Some(Finish::ShuttingDown));
        assert_eq!(reply_to(engine.submit(request(2, 3, 9))).await.finish, Some(Finish::ShuttingDown));
        drop(hold);
    };
    tokio::join!(engine.drain(Duration::from_secs(600)), clients);
    assert_eq!(running.backlog(), 10);
    assert_eq!(reply_to(running).await.finish, Some(Finish::Length));
}

#[tokio::test]
async fn a_drain_ends_what_outlasts_its_grace() {
    let (engine, _hold) = start_held(EngineSettings::default());
    let running = started(&engine, request(0, 3, 9)).await;
    engine.drain(Duration::from_millis(1)).await;
    assert_eq!(reply_to(running).await.finish, Some(Finish::ShuttingDown));
}

#[test]
fn the_device_is_released_with_the_last_handle() {
    let (alive, dropped) = mpsc::channel();
    drop(start_hooked(EngineSettings::default(), move || alive.send(()).or(Ok(()))));
    assert_eq!(dropped.recv_timeout(Duration::from_secs(60)), Err(mpsc::RecvTimeoutError::Disconnected));
}

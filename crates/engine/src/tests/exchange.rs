//! Stories of pins and reservations, on an engine with its threads.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Waker};

use octavo_protocol::{Capacity, DeviceError, TokenId};

use super::fake::{Fake, solo};
use super::threads::reply_to;
use super::{ROOMY, request};
use crate::{Engine, EngineSettings, HashedPrompt, Request};

/// The host holds one history and a half.
const SMALL: Capacity = Capacity { host_pages: 6, ..ROOMY };

/// Four full pages, and a token.
fn history(tag: TokenId) -> Request {
    request(tag, 17, 1)
}

/// An engine whose transfers end only while the flag is set, and two prompts.
fn start() -> (Engine, Arc<AtomicBool>, [HashedPrompt; 2]) {
    let transfers_end = Arc::new(AtomicBool::new(true));
    let (mut device, flag) = (Fake::new(SMALL), transfers_end.clone());
    device.host.fate = Box::new(move |_| flag.load(SeqCst).then_some(true));
    let engine = Engine::start::<DeviceError>(EngineSettings::default(), move || Ok(Box::new(device))).unwrap();
    let prompts = [0, 1].map(|tag| engine.hash_prompt(history(tag)));
    (engine, transfers_end, prompts)
}

fn waits(future: Pin<&mut impl Future>) -> bool {
    future.poll(&mut Context::from_waker(Waker::noop())).is_pending()
}

#[tokio::test]
async fn a_lease_waits_for_its_stores_and_outlasts_later_prompts_but_not_a_reset() {
    let (engine, transfers_end, [first, second]) = start();
    transfers_end.store(false, SeqCst);
    reply_to(engine.submit(history(0))).await;
    let mut lease = pin!(engine.pin_prefix(&first));
    assert!(waits(lease.as_mut()));
    transfers_end.store(true, SeqCst);
    let lease = lease.await;

    reply_to(engine.submit(history(1))).await;
    assert_eq!((engine.pin_prefix(&second).await.count(), lease.count(), lease.are_valid()), (2, 4, true));
    engine.reset_prefix_cache();
    assert_eq!((lease.are_valid(), engine.stats().host.used_pages), (false, 4));
    drop(lease);
    assert_eq!(engine.stats().host.used_pages, 0);
}

#[tokio::test]
async fn a_reservation_waits_for_room_unless_it_takes_part() {
    let (engine, _, [first, second]) = start();
    let holder = engine.reserve_prefix(&first, 4, false).await;
    assert_eq!(engine.reserve_prefix(&second, 4, true).await.lacking(), [0, 1]);
    let mut next = pin!(engine.reserve_prefix(&second, 4, false));
    assert!(waits(next.as_mut()));
    drop(holder);
    assert_eq!(next.await.lacking(), [0, 1, 2, 3]);
}

#[tokio::test]
async fn requests_with_one_prefix_pull_it_once() {
    let (engine, _, [prompt, _]) = start();
    let first = engine.reserve_prefix(&prompt, 3, false).await;
    let mut second = pin!(engine.reserve_prefix(&prompt, 4, false));
    assert!(waits(second.as_mut()));
    drop(first.fill());
    assert_eq!(second.await.lacking(), [3]);
}

#[tokio::test]
async fn a_read_that_was_given_up_keeps_its_pages_and_its_request_prefills() {
    let (engine, _, [prompt, _]) = start();
    let read = engine.reserve_prefix(&prompt, 4, false).await.pinned().clone();
    assert_eq!(reply_to(engine.submit(history(0))).await, solo(&history(0), &SMALL));
    assert_eq!((engine.stats().host.hits, engine.stats().host.pinned_pages), (0, 4));
    drop(read);
    assert_eq!(engine.stats().host.pinned_pages, 0);
}

//! Stories of a model with a sliding window.

use octavo_protocol::Capacity;

use super::fake::POISON;
use super::offload::Rig;
use super::{ROOMY, request};
use crate::{Request, Tier};

/// The window reaches two pages back, so there is a regular fork every 128 tokens.
const WINDOWED: Capacity = Capacity { window: Some(8), step_tokens: 16, ..ROOMY };

/// Leaves the prompt of `request(0, ..)` after `shared` tokens.
fn fork_at(shared: usize, tag: u32) -> Request {
    Request {
        prompt: [request(0, shared, 1).prompt, vec![30, tag], request(1, 30, 1).prompt].concat(),
        ..request(0, 1, 2)
    }
}

#[test]
fn the_window_costs_a_few_pages_however_long_the_context() {
    let capacity = Capacity { pages: 100, ..WINDOWED }.usable().unwrap();
    assert_eq!(capacity.context_tokens, 4 * (100 - 11));
    let mut rig = Rig::new(capacity);
    rig.serve(request(0, 300, 100));
    assert_eq!(rig.scheduler.stats().preemptions, 0);
}

#[test]
fn a_conversation_resumes_after_its_reply_or_after_its_prompt() {
    let mut rig = Rig::new(Capacity { pages: 100, ..WINDOWED });
    rig.serve(request(0, 201, 60));
    let with_reply = [&request(0, 201, 1).prompt[..], &rig.clients[0].reply.tokens, &[30]].concat();
    assert_eq!(rig.serve(Request { prompt: with_reply, ..request(0, 1, 1) }), 260);
    assert_eq!(rig.serve(fork_at(198, 0)), 196);
}

#[test]
fn a_fork_elsewhere_resumes_at_a_regular_one_and_is_then_remembered() {
    let mut rig = Rig::new(Capacity { pages: 120, ..WINDOWED });
    rig.serve(request(0, 330, 1));
    assert_eq!(rig.serve(fork_at(170, 0)), 128);
    // This one's window takes the place of every expendable page, and of no other.
    rig.serve(request(5, 40, 1));
    assert_eq!(rig.serve(fork_at(170, 1)), 168);
}

#[test]
fn the_host_keeps_the_window_only_before_forks_and_a_history_is_loaded_with_it() {
    let mut rig = Rig::new(Capacity { pages: 40, host_pages: 200, ..WINDOWED }.usable().unwrap());
    rig.serve(request(0, 101, 1));
    let window_pages = rig.scheduler.cached_hashes(Tier::Host).count() - 25;
    assert_eq!(window_pages, 1 + 3, "those of its start and of its end");
    rig.fill_device();
    assert_eq!(rig.serve(request(0, 101, 1)), 100);
    assert!(rig.scheduler.stats().host.hits >= 96);
}

#[test]
fn a_request_that_fails_leaves_no_page_of_its_window_in_the_cache() {
    let mut rig = Rig::new(WINDOWED);
    let mut poisoned = request(0, 100, 1);
    poisoned.prompt[0] = POISON;
    rig.add(poisoned);
    rig.run();
    assert_eq!(rig.scheduler.cached_hashes(Tier::Device).count(), 0);
}

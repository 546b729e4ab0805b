//! Chunks that are paused between layers. These models have three, and a chunk goes through one in each step.

use std::num::NonZero;

use octavo_protocol::Capacity;

use super::stories::Rig;
use super::{ROOMY, request};
use crate::{Finish, Request};

const PAUSING: Capacity = Capacity { pausable_layers: Some(3), ..ROOMY };

fn pausing_rig(capacity: Capacity) -> Rig {
    let mut rig = Rig::new(capacity);
    rig.scheduler.pause_after_every(NonZero::<usize>::MIN);
    rig
}

#[test]
fn a_paused_chunk_samples_and_is_cached_only_after_its_last_layer_while_a_stream_goes_on() {
    let mut rig = pausing_rig(PAUSING);
    let stream = rig.add(request(0, 2, 20));
    for _ in 0..3 {
        rig.step();
    }
    let prompt = rig.add(request(1, 17, 1));
    let pages = |rig: &Rig| rig.scheduler.cached_hashes(crate::Tier::Device).count();
    for (streamed, sampled, cached_pages) in [(2, 0, 0), (3, 0, 1), (4, 1, 6)] {
        assert_eq!(rig.step(), [(stream, 1), (prompt, 17)]);
        assert_eq!([stream, prompt].map(|client| rig.clients[client].reply.tokens.len()), [streamed, sampled]);
        assert_eq!(pages(&rig), cached_pages);
    }
    assert_eq!((rig.scheduler.step_stats().paused, rig.scheduler.stats().step_tokens), (4, 2 + 3 + 17));
    rig.run();
    rig.assert_all_match_solo();
}

#[test]
fn a_short_prompt_passes_a_paused_chunk_and_one_of_like_length_waits() {
    let mut rig = pausing_rig(PAUSING);
    let long = rig.add(request(0, 100, 1));
    assert_eq!(rig.step(), [(long, 32)]);
    let (like, short) = (rig.add(request(1, 90, 1)), rig.add(request(2, 10, 1)));
    assert_eq!(rig.step(), [(short, 10), (long, 32)]);
    assert_eq!(rig.step(), [(long, 32)]);
    assert!(rig.clients[short].reply.finish.is_some() && rig.clients[like].cached_tokens.is_none());
    rig.run();
    rig.assert_all_match_solo();
}

#[test]
fn a_paused_chunk_ends_before_a_more_urgent_one_begins() {
    let mut rig = pausing_rig(PAUSING);
    let first = rig.add(request(0, 20, 1));
    rig.step();
    let urgent = rig.add(Request { priority: -1, ..request(1, 30, 1) });
    assert_eq!([(); 3].map(|()| rig.step()), [[(first, 20)], [(first, 20)], [(urgent, 30)]]);
    rig.run();
    rig.assert_all_match_solo();
}

#[test]
fn a_cancelled_chunk_gives_its_place_up_at_once_and_leaves_nothing_in_the_cache() {
    let mut rig = pausing_rig(PAUSING);
    let cancelled = rig.add(request(0, 20, 1));
    rig.step();
    rig.submit();
    rig.scheduler.end(rig.clients[cancelled].key, Some(Finish::ShuttingDown));
    let again = rig.add(request(0, 20, 1));
    assert_eq!(rig.submit(), [(again, 20)]);
    rig.run();
    assert_eq!(rig.clients[again].cached_tokens, Some(0));
    assert_eq!(rig.clients[again].reply.finish, Some(Finish::Length));
    assert_eq!(rig.scheduler.stats().used_pages, 0);
}

#[test]
fn a_preempted_chunk_starts_again_from_the_first_layer() {
    let mut rig = pausing_rig(Capacity { pages: 12, context_tokens: 48, pausable_layers: Some(20), ..ROOMY });
    rig.add(request(0, 3, 40));
    for _ in 0..20 {
        rig.step();
    }
    let paused = rig.add(request(1, 30, 2));
    while rig.scheduler.stats().preemptions == 0 {
        rig.step();
    }
    assert!(rig.clients[paused].cached_tokens.is_some() && rig.clients[paused].reply.tokens.is_empty());
    rig.run();
    rig.assert_all_match_solo();
}

use octavo_protocol::Capacity;

use super::stories::Rig;
use super::{ROOMY, request};
use crate::Request;

const LONG_PAGES: Capacity = Capacity { page_tokens: 16, ..ROOMY };

/// The first `shared` tokens of the first request and its reply, and then some others.
fn turn_after(rig: &Rig, shared: usize) -> Request {
    let earlier = &rig.clients[0];
    let history = [&earlier.request.prompt[..], &earlier.reply.tokens].concat();
    Request { prompt: [&history[..shared], &[30; 5]].concat(), max_tokens: 3, ..Request::default() }
}

#[test]
fn a_turn_resumes_at_a_quarter_of_a_page_whether_it_keeps_the_reply_or_drops_it() {
    // The reply's last token has no KV. With drafts, the last shared one's depends on a new token.
    for (draft_tokens, shared, cached) in [(0, 60, 56), (0, 36, 36), (0, 47, 44), (2, 60, 56), (2, 36, 32), (2, 37, 36)]
    {
        let mut rig = Rig::new(Capacity { draft_tokens, ..LONG_PAGES });
        rig.cached_tokens_of(request(0, 37, 23));
        assert_eq!(rig.cached_tokens_of(turn_after(&rig, shared)), cached);
        rig.assert_all_match_solo();
    }
}

#[test]
fn the_page_that_was_copied_stays_cached() {
    let mut rig = Rig::new(LONG_PAGES);
    rig.cached_tokens_of(request(0, 70, 1));
    assert_eq!(rig.cached_tokens_of(turn_after(&rig, 20)), 20);
    assert_eq!(rig.cached_tokens_of(request(0, 70, 1)), 68);
    rig.assert_all_match_solo();
}

#[test]
fn a_request_that_needs_every_page_does_without_the_copy() {
    let mut rig = Rig::new(Capacity { pages: 3, context_tokens: 48, ..LONG_PAGES });
    rig.cached_tokens_of(request(0, 40, 1));
    assert_eq!(rig.cached_tokens_of(turn_after(&rig, 38)), 32);
    rig.assert_all_match_solo();
}

#[test]
fn another_salt_finds_no_part_of_a_page() {
    let mut rig = Rig::new(LONG_PAGES);
    let salted = |request| Request { cache_salt: Some("salt".into()), ..request };
    rig.cached_tokens_of(salted(request(0, 21, 1)));
    rig.cached_tokens_of(request(0, 30, 1));
    assert_eq!(rig.cached_tokens_of(salted(request(0, 30, 1))), 20);
}

#[test]
fn a_model_with_a_window_shares_only_whole_pages() {
    let mut rig = Rig::new(Capacity { window: Some(8), ..LONG_PAGES });
    rig.cached_tokens_of(request(0, 40, 1));
    assert_eq!(rig.cached_tokens_of(turn_after(&rig, 38)), 32);
    rig.assert_all_match_solo();
}

//! Chooses the data-parallel rank for a request that names none. It stays there, with its KV.

use super::Sequence;
use super::rank::RankScheduler;

/// Each request on a rank weighs as much as this many tokens to prefill. So a conversation returns to its history, and
/// a shared system prompt spreads to other ranks once its own is busy.
const REQUEST_TOKENS: usize = 1024;

/// Of the ranks with room, if any has, the one where the request would start soonest. Ties go to each in `turn`.
pub(super) fn place(ranks: &[RankScheduler], sequence: &Sequence, turn: usize) -> usize {
    let badness = |&dp_rank: &usize| {
        let rank = &ranks[dp_rank];
        let hit = rank.lookup(sequence);
        let missing = sequence.tokens.len() - hit.pages() * rank.capacity.page_tokens;
        (!rank.has_room_after_queue(sequence, &hit), missing + rank.backlog() + REQUEST_TOKENS * rank.requests())
    };
    let in_turn = (0..ranks.len()).map(|offset| (turn + offset) % ranks.len());
    if ranks.len() == 1 { 0 } else { in_turn.min_by_key(badness).expect("there is a rank") }
}

//! Drafts that need no weights: where a sequence's last tokens have occurred before, what followed then may follow now.

use octavo_protocol::TokenId;

use super::Tally;

/// Matches of this length and more share their odds.
const LONG_MATCH: usize = 16;
/// The search compares this many tokens at a time, which the compiler does with vector instructions.
const BLOCK_TOKENS: usize = 64;

/// The lengths of suffix to look for. The longest that has occurred before wins, and its latest occurrence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lookup {
    pub shortest: usize,
    pub longest: usize,
}

/// A sequence's last `length` tokens equal those that lie `distance` before them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Match {
    distance: usize,
    length: usize,
}

impl Lookup {
    /// One pass over the tokens costs far less than the step that attends to them, so there is no index to keep.
    pub(super) fn find(&self, tokens: &[TokenId]) -> Option<Match> {
        let (&last, earlier) = tokens.split_last()?;
        let blocks = earlier.chunks(BLOCK_TOKENS).enumerate().rev().filter(|(_, block)| block.contains(&last));
        let ends = blocks.flat_map(|(index, block)| (0..block.len()).rev().map(move |at| index * BLOCK_TOKENS + at));
        let mut best = Match { distance: 0, length: 0 };
        for end in ends.filter(|&end| tokens[end] == last) {
            let pairs = tokens[..=end].iter().rev().zip(tokens.iter().rev()).take(self.longest);
            let length = pairs.take_while(|(then, now)| then == now).count();
            if length > best.length {
                best = Match { distance: earlier.len() - end, length };
            }
            if length == self.longest {
                break;
            }
        }
        (best.length >= self.shortest.max(1)).then_some(best)
    }
}

impl Match {
    /// The tokens that will follow for as long as the match lasts.
    pub(super) fn continuation(self, tokens: &[TokenId]) -> impl Iterator<Item = TokenId> {
        tokens[tokens.len() - self.distance..].iter().copied().cycle()
    }
}

/// How often a match of each length has lasted one more token. Every token shows that, whether it was drafted or not.
#[derive(Default)]
pub(super) struct MatchOdds(Box<[Tally; LONG_MATCH + 1]>);

impl MatchOdds {
    /// The odds that a match lasts one more token, two more, and so on.
    pub(super) fn of_lasting(&self, matched: Match) -> impl Iterator<Item = f64> {
        (matched.length..).scan(1.0, |lasting, length| {
            let length = length.min(LONG_MATCH);
            *lasting *= self.0[length].odds(length as f64 / (length + 1) as f64);
            Some(*lasting)
        })
    }

    /// Extends a match over the last `new` tokens, unless one of them ends it.
    pub(super) fn follow(&mut self, mut matched: Match, tokens: &[TokenId], new: usize) -> Option<Match> {
        for position in tokens.len() - new..tokens.len() {
            let lasts = tokens[position] == tokens[position - matched.distance];
            self.0[matched.length.min(LONG_MATCH)].count(lasts);
            matched.length += 1;
            if !lasts {
                return None;
            }
        }
        Some(matched)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_of_the_longest_matches_is_found() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..500 {
            let kinds = rng.u32(1..40);
            let tokens: Vec<_> = (0..rng.usize(..300)).map(|_| rng.u32(..kinds)).collect();
            let shortest = rng.usize(1..4);
            let lookup = Lookup { shortest, longest: shortest + rng.usize(..6) };
            let occurs = |length: usize| {
                let suffix = &tokens[tokens.len().checked_sub(length)?..];
                let distance =
                    (1..tokens.len()).find(|distance| tokens[..tokens.len() - distance].ends_with(suffix))?;
                Some(Match { distance, length })
            };
            assert_eq!(lookup.find(&tokens), (shortest..=lookup.longest).rev().find_map(occurs));
        }
    }
}

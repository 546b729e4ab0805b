//! From logits to a token, by the Gumbel-max trick: the largest of `logit / temperature + noise` is a fair draw.

use std::collections::HashMap;

use octavo_protocol::{Logprobs, Sampling, TokenId};

use super::ranking::{largest, top_k};

/// The prompt, then the output so far.
#[derive(Clone, Copy, Debug)]
pub struct History<'a> {
    pub tokens: &'a [TokenId],
    pub prompt_len: usize,
}

pub fn logprobs(logits: &[f32], token: TokenId, top: usize) -> Logprobs {
    let largest = largest(logits);
    let chosen = logits[token as usize];
    let log_total = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln() as f32;
    Logprobs {
        logprob: chosen - largest - log_total,
        rank: 1 + logits.iter().filter(|&&logit| logit > chosen).count() as u32,
        top: top_k(logits, top).into_iter().map(|id| (id as TokenId, logits[id] - largest - log_total)).collect(),
    }
}

/// The token for `position` (a prompt of `n` tokens is followed by position `n`), or none if a logit is not finite
/// or nothing is allowed.
pub fn sample(
    logits: &[f32],
    sampling: &Sampling,
    history: History<'_>,
    position: usize,
    mask: Option<&[u32]>,
) -> Option<TokenId> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return None;
    }
    let mut scores = adjusted(logits, sampling, history, mask);
    let largest = largest(&scores);
    if !largest.is_finite() {
        return None;
    }
    if sampling.temperature == 0.0 {
        return scores.iter().position(|&score| score == largest).map(|token| token as TokenId);
    }
    scores.iter_mut().for_each(|score| *score = (*score - largest) / sampling.temperature);
    let threshold = threshold(&scores, sampling);
    let mut winner = None;
    let mut to_beat = f32::NEG_INFINITY;
    for (token, score) in (0..).zip(scores).filter(|&(_, score)| score >= threshold) {
        let bits = noise_bits(sampling.seed, position, token);
        // This bound rules most tokens out without their two logarithms.
        let most_noise = (bits.leading_zeros() + 1) as f32;
        if score + most_noise > to_beat && score + gumbel(bits) > to_beat {
            winner = Some(token);
            to_beat = score + gumbel(bits);
        }
    }
    winner
}

/// The logits after biases, penalties and the mask.
fn adjusted(logits: &[f32], sampling: &Sampling, history: History<'_>, mask: Option<&[u32]>) -> Vec<f32> {
    let mut scores = logits.to_vec();
    for &(token, bias) in &sampling.logit_bias {
        scores[token as usize] += bias;
    }
    let (prompt, output) = history.tokens.split_at(history.prompt_len);
    if output.len() < sampling.min_tokens {
        sampling.held_back.iter().for_each(|&token| scores[token as usize] = f32::NEG_INFINITY);
    }
    let mut times_output: HashMap<TokenId, f32> = prompt.iter().map(|&token| (token, 0.0)).collect();
    output.iter().for_each(|&token| *times_output.entry(token).or_default() += 1.0);
    for (token, times) in times_output {
        let score = &mut scores[token as usize];
        *score = if *score > 0.0 { *score / sampling.repetition_penalty } else { *score * sampling.repetition_penalty };
        *score -= sampling.frequency_penalty * times;
        *score -= sampling.presence_penalty * times.min(1.0);
    }
    if let Some(mask) = mask {
        for (token, score) in scores.iter_mut().enumerate() {
            if mask.get(token / 32).is_none_or(|word| word >> (token % 32) & 1 == 0) {
                *score = f32::NEG_INFINITY;
            }
        }
    }
    scores
}

/// The lowest score that min-p, then top-k, then top-p of what is left will keep. The best score is zero.
fn threshold(scores: &[f32], sampling: &Sampling) -> f32 {
    let mut floor = sampling.min_p.ln();
    if sampling.top_k > 0 {
        floor = top_k(scores, sampling.top_k).last().map_or(floor, |&last| floor.max(scores[last]));
    }
    if sampling.top_p < 1.0 {
        let mut left: Vec<f32> = scores.iter().copied().filter(|&score| score >= floor).collect();
        left.sort_unstable_by(|a, b| b.total_cmp(a));
        let mass = |score: f32| f64::from(score.exp());
        let mut wanted = f64::from(sampling.top_p) * left.iter().copied().map(mass).sum::<f64>();
        for score in left {
            wanted -= mass(score);
            if wanted <= 0.0 {
                return score;
            }
        }
    }
    floor
}

/// A counter hash in wrapping 32-bit arithmetic. The two keys are the same for a whole row of logits, which leaves
/// two rounds for each token.
pub fn noise_bits(seed: u64, position: usize, token: TokenId) -> u32 {
    let (low, high) = (seed as u32, (seed >> 32) as u32);
    let position = position as u32;
    let first_key = mix(mix(mix(position ^ 0x9E37_79B9) ^ low) ^ high);
    let second_key = mix(mix(mix(high ^ 0x7F4A_7C15) ^ low) ^ position);
    mix(mix(token ^ first_key) ^ second_key)
}

/// MurmurHash3's finaliser.
fn mix(mut bits: u32) -> u32 {
    bits = (bits ^ bits >> 16).wrapping_mul(0x85EB_CA6B);
    bits = (bits ^ bits >> 13).wrapping_mul(0xC2B2_AE35);
    bits ^ bits >> 16
}

/// Gumbel noise from uniform bits. Small numbers give the winning tail, which is where f32 is finest.
pub fn gumbel(bits: u32) -> f32 {
    let uniform = ((bits as f32 + 0.5) / 4_294_967_296.0).min(1f32.next_down());
    -(-(-uniform).ln_1p()).ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_HISTORY: History<'_> = History { tokens: &[], prompt_len: 0 };

    /// Checks how often each token is drawn, as the position varies and as the seed does.
    fn assert_shares(probabilities: [f32; 4], sampling: Sampling, weights: [f32; 4]) {
        const DRAWS: usize = 10_000;
        for (seed_step, position_step) in [(0, 1), (1, 0), (1 << 32, 0)] {
            let mut shares = [0.0; 4];
            for draw in 0..DRAWS {
                let sampling = Sampling { seed: seed_step * draw as u64, ..sampling.clone() };
                let token = sample(&probabilities.map(f32::ln), &sampling, NO_HISTORY, position_step * draw, None);
                shares[token.unwrap() as usize] += 1.0 / DRAWS as f32;
            }
            for (share, weight) in shares.iter().zip(weights) {
                let close = (share - weight / weights.iter().sum::<f32>()).abs() < 0.02;
                assert!(close && (*share == 0.0) == (weight == 0.0), "{shares:?} are not as {weights:?}");
            }
        }
    }

    #[test]
    fn draws_follow_the_tempered_and_truncated_distribution() {
        let probabilities = [0.4, 0.3, 0.2, 0.1];
        let plain = Sampling::default;
        assert_shares(probabilities, plain(), [4.0, 3.0, 2.0, 1.0]);
        assert_shares(probabilities, Sampling { temperature: 0.5, ..plain() }, [16.0, 9.0, 4.0, 1.0]);
        assert_shares(probabilities, Sampling { min_p: 0.3, ..plain() }, [4.0, 3.0, 2.0, 0.0]);
        assert_shares(probabilities, Sampling { top_p: 0.75, ..plain() }, [4.0, 3.0, 2.0, 0.0]);
        assert_shares(probabilities, Sampling { top_k: 3, top_p: 0.75, ..plain() }, [4.0, 3.0, 0.0, 0.0]);
    }

    #[test]
    fn the_winner_is_the_largest_logit_plus_noise() {
        let logits: Vec<f32> = (0..1000u16).map(|token| 3.0 * f32::from(token).sin()).collect();
        for position in 0..200 {
            let noisy = (0..).zip(&logits).map(|(token, logit)| logit + gumbel(noise_bits(0, position, token)));
            let expected = top_k(&noisy.collect::<Vec<_>>(), 1)[0] as TokenId;
            assert_eq!(sample(&logits, &Sampling::default(), NO_HISTORY, position, None), Some(expected));
        }
    }

    #[test]
    fn tokens_tied_with_the_threshold_are_kept() {
        for sampling in [Sampling { top_k: 2, ..Sampling::default() }, Sampling { top_p: 0.6, ..Sampling::default() }] {
            assert_shares([0.5, 0.2, 0.2, 0.1], sampling, [5.0, 2.0, 2.0, 0.0]);
        }
    }

    #[test]
    fn only_the_repetition_penalty_counts_the_prompt() {
        let sampling =
            Sampling { repetition_penalty: 2.0, frequency_penalty: 0.5, presence_penalty: 0.25, ..Sampling::default() };
        let history = History { tokens: &[0, 1, 1, 2], prompt_len: 1 };
        assert_eq!(adjusted(&[4.0, 4.0, -4.0, 4.0], &sampling, history, None), [2.0, 0.75, -8.75, 4.0]);
    }

    #[test]
    fn forbidden_tokens_are_never_chosen() {
        let sampling = Sampling { temperature: 0.0, min_tokens: 1, held_back: vec![0], ..Sampling::default() };
        let choose = |logits: [f32; 3], mask| sample(&logits, &sampling, NO_HISTORY, 0, Some(&[mask]));
        assert_eq!(choose([9.0, 1.0, 1.0], 0b111), Some(1));
        assert_eq!(choose([9.0, 1.0, 1.0], 0b101), Some(2));
        assert_eq!(choose([9.0, 1.0, 1.0], 0b001), None);
        assert_eq!(choose([9.0, 1.0, f32::NAN], 0b111), None);
    }

    #[test]
    fn logprobs_rank_the_token_and_list_the_likeliest_first() {
        let scored = logprobs(&[0.1f32, 0.6, 0.3].map(|p| p.ln() + 7.0), 0, 2);
        assert!((scored.logprob.exp() - 0.1).abs() < 1e-6);
        assert_eq!((scored.rank, scored.top[0].0, scored.top[1].0, scored.top.len()), (3, 1, 2, 2));
    }
}

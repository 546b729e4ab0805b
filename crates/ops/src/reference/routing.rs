//! From router logits to experts.

use super::ranking::{largest, top_k};
use crate::op::{Routing, Scoring};

/// One token's experts and their weights, best first.
pub fn route(routing: &Routing, logits: &[f32], bias: Option<&[f32]>) -> Vec<(usize, f32)> {
    assert_eq!(logits.len(), routing.experts);
    let biased = |scores: &[f32]| match bias {
        Some(bias) => scores.iter().zip(bias).map(|(score, bias)| score + bias).collect(),
        None => scores.to_vec(),
    };
    match routing.scoring {
        Scoring::Softmax => {
            let winners = top_k(&biased(logits), routing.top_k);
            let weights = softmax(&winners.iter().map(|&expert| logits[expert]).collect::<Vec<_>>());
            winners.into_iter().zip(weights).collect()
        }
        Scoring::GroupedSigmoid { groups, kept_groups, normalise, scale } => {
            let scores: Vec<f32> = logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect();
            let winners = top_k(&keep_best_groups(biased(&scores), groups, kept_groups), routing.top_k);
            let total = if normalise { winners.iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20 } else { 1.0 };
            winners.into_iter().map(|expert| (expert, scores[expert] / total * scale)).collect()
        }
        Scoring::SqrtSoftplus { scale } => {
            let scores: Vec<f32> = logits.iter().map(|&logit| softplus(logit).sqrt()).collect();
            let winners = top_k(&biased(&scores), routing.top_k);
            let total = winners.iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20;
            winners.into_iter().map(|expert| (expert, scores[expert] / total * scale)).collect()
        }
    }
}

/// Hash routing, as logits for [`Scoring::SqrtSoftplus`] with no bias: each expert's score is multiplied by the number of
/// times that it is `listed`.
pub fn hashed_logits(logits: &[f32], listed: &[f32]) -> Vec<f32> {
    let of_expert = |(expert, &logit): (usize, &f32)| match listed.iter().filter(|&&it| it == expert as f32).count() {
        0 => f32::NEG_INFINITY,
        1 => logit,
        times => {
            let squared_score = (times * times) as f32 * softplus(logit);
            squared_score + (-(-squared_score).exp_m1()).ln()
        }
    };
    logits.iter().enumerate().map(of_expert).collect()
}

fn softplus(logit: f32) -> f32 {
    logit.max(0.0) + (-logit.abs()).exp().ln_1p()
}

/// The sum is taken in f64, so that its order does not matter.
fn softmax(logits: &[f32]) -> Vec<f32> {
    let largest = largest(logits);
    let weights: Vec<f32> = logits.iter().map(|logit| (logit - largest).exp()).collect();
    let total = weights.iter().copied().map(f64::from).sum::<f64>() as f32;
    weights.into_iter().map(|weight| weight / total).collect()
}

/// Masks all but the best groups with -∞. Zero would not do: biased scores can be negative.
fn keep_best_groups(mut scores: Vec<f32>, groups: usize, kept_groups: usize) -> Vec<f32> {
    let size = scores.len() / groups;
    let two_best = |group: &[f32]| top_k(group, 2).into_iter().map(|expert| group[expert]).sum();
    let kept = top_k(&scores.chunks(size).map(two_best).collect::<Vec<f32>>(), kept_groups);
    for (index, group) in scores.chunks_mut(size).enumerate() {
        if !kept.contains(&index) {
            group.fill(f32::NEG_INFINITY);
        }
    }
    scores
}

#[cfg(test)]
mod tests {
    use super::*;

    const GROUPED: Routing = Routing {
        experts: 6,
        top_k: 2,
        scoring: Scoring::GroupedSigmoid { groups: 3, kept_groups: 1, normalise: true, scale: 2.5 },
    };

    #[test]
    fn the_best_group_wins_even_without_the_best_expert_and_the_bias_weighs_nothing() {
        for offset in [0.0, 40.0, -40.0] {
            let bias = [0.03, 0.0, 0.02, 0.021, 0.01, 0.01].map(|bias| bias + offset);
            assert_eq!(route(&GROUPED, &[0.0; 6], Some(&bias)), [(3, 1.25), (2, 1.25)]);
        }
    }

    #[test]
    fn listed_experts_win_whatever_their_scores_and_one_that_is_listed_twice_counts_twice() {
        let routing = Routing { experts: 4, top_k: 3, scoring: Scoring::SqrtSoftplus { scale: 1.5 } };
        let routes = route(&routing, &hashed_logits(&[9.0, -2.0, 9.0, -2.0], &[3.0, 1.0, 3.0]), None);
        for ((expert, weight), expected) in routes.into_iter().zip([(3, 1.0), (1, 0.5), (0, 0.0)]) {
            assert!(expert == expected.0 && (weight - expected.1).abs() < 1e-6, "{expert} has {weight}");
        }
    }

    #[test]
    fn softmax_ties_go_to_the_lower_id_among_negative_logits() {
        let routing = Routing { experts: 4, top_k: 2, scoring: Scoring::Softmax };
        assert_eq!(route(&routing, &[-9.0, -3.0, -3.0, -3.0], None), [(1, 0.5), (2, 0.5)]);
    }
}

//! Routing must match the reference exactly: rounding would hide a wrong expert.

use octavo_ops::{Routing, Scoring, reference};
use octavo_resolver::Card;

use crate::driver::Ptr;
use crate::error::{Error, Result};
use crate::ops::moe::{ExpertTiles, Router, Routes};
use crate::ops::tensor::Logits;
use crate::verify::{Case, Cost, Expectation, Fixture, Readback, Size, row_error};

/// Random router logits and the reference's view of them.
pub(crate) struct RandomRouter {
    pub(crate) router: Router,
    logits: Vec<f32>,
    bias: Option<Vec<f32>>,
    padding: Option<usize>,
}

/// Where a check's logits and biases lie.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scores {
    pub(crate) logit_centre: f32,
    pub(crate) bias_centre: f32,
    pub(crate) bias_spread: f32,
    /// The experts are dealt out like cards, so that all get the same number of tokens.
    pub(crate) dealt: bool,
}

impl Scores {
    /// A bias this large loses the scores' low bits unless everything stays f32. Its small spread loads the experts
    /// evenly, as a trained one does.
    pub(crate) const EVEN: Self = Self { logit_centre: 0.0, bias_centre: 40.0, bias_spread: 0.004, dealt: false };
    /// A wider bias loads the experts unevenly, as a rank that holds only some of them finds it.
    pub(crate) const UNEVEN: Self = Self { bias_spread: 0.05, ..Self::EVEN };
    pub(crate) const DEALT: Self = Self { dealt: true, ..Self::EVEN };
}

impl RandomRouter {
    /// The rank holds `local_experts` and `shared` shared ones. `padding` is a row with no token.
    pub(crate) fn new(
        fixture: &mut Fixture,
        routing: Routing,
        (local_experts, shared): (std::ops::Range<usize>, usize),
        (tokens, padding): (usize, Option<usize>),
        scores: Scores,
    ) -> Result<Self> {
        let stride = routing.experts.next_multiple_of(4);
        let mut around = |centre: f32, spread: f32| centre + spread * (fixture.rng.f32() + fixture.rng.f32() - 1.0);
        let choices: Vec<_> =
            (0..1 << 12).map(|_| with_round_score(routing.scoring, around(scores.logit_centre, 2.5))).collect();
        let bias = (routing.scoring != Scoring::Softmax)
            .then(|| (0..routing.experts).map(|_| around(scores.bias_centre, scores.bias_spread)).collect::<Vec<_>>());
        let mut logits: Vec<_> = (0..tokens * stride).map(|_| choices[fixture.rng.usize(..choices.len())]).collect();
        if scores.dealt {
            deal(&mut fixture.rng, routing, logits.chunks_mut(stride));
        }
        let positions: Vec<i32> = (0..tokens).map(|token| if Some(token) == padding { -1 } else { 0 }).collect();
        let router = Router {
            routing,
            local_experts,
            shared,
            logits: Logits { start: fixture.upload(&logits)?, stride },
            bias: bias.as_ref().map_or(Ok(Ptr::NULL), |bias| fixture.upload(bias))?,
            positions: fixture.upload(&positions)?,
        };
        Ok(Self { router, logits, bias, padding })
    }

    /// For each of a token's experts, its index on this rank if the rank holds it, and its weight.
    pub(crate) fn expected(&self, token: usize) -> Vec<(Option<usize>, f32)> {
        let Router { routing, local_experts, shared, logits, .. } = &self.router;
        if Some(token) == self.padding {
            return vec![(None, 0.0); self.router.experts_per_token()];
        }
        let chosen =
            reference::route(routing, &self.logits[token * logits.stride..][..routing.experts], self.bias.as_deref());
        let routed = chosen
            .into_iter()
            .map(|(expert, weight)| (local_experts.contains(&expert).then(|| expert - local_experts.start), weight));
        routed.chain((0..*shared).map(|index| (Some(local_experts.len() + index), 1.0))).collect()
    }
}

/// Raises each token's hand of experts above the rest, and shuffles them all again when they run out.
fn deal<'a>(rng: &mut fastrand::Rng, routing: Routing, tokens: impl Iterator<Item = &'a mut [f32]>) {
    let mut deck = Vec::new();
    for logits in tokens {
        if deck.len() < routing.top_k {
            deck = Vec::from_iter(0..routing.experts);
            rng.shuffle(&mut deck);
        }
        for expert in deck.split_off(deck.len() - routing.top_k) {
            logits[expert] = with_round_score(routing.scoring, 4.0 + rng.f32());
        }
    }
}

/// A nearby logit whose score is a whole number of f32's steps at 40. The score plus a bias near 40 is then far
/// from any tie, so the last bit of a sound kernel's exponential cannot change the experts.
fn with_round_score(scoring: Scoring, logit: f32) -> f32 {
    let step = f64::from(40f32.next_up() - 40.0);
    let rounded = |score: f64| (score / step).round() * step;
    if let Scoring::SqrtSoftplus { .. } = scoring {
        return rounded(f64::from(logit).exp().ln_1p().sqrt()).powi(2).exp_m1().ln() as f32;
    }
    let score = rounded(1.0 / (1.0 + f64::from(-logit).exp()));
    (score / (1.0 - score)).ln() as f32
}

const V4: Routing = Routing { experts: 256, top_k: 6, scoring: Scoring::SqrtSoftplus { scale: 1.5 } };

pub(crate) fn cases(_card: &Card) -> Vec<Case> {
    let sigmoid =
        |groups, kept_groups, normalise| Scoring::GroupedSigmoid { groups, kept_groups, normalise, scale: 2.5 };
    let models = [
        (Size::Small, "mini DeepSeek", Routing { experts: 16, top_k: 4, scoring: sigmoid(4, 2, true) }, 0..16, 1, 37),
        (Size::Small, "Mixtral", Routing { experts: 8, top_k: 2, scoring: Scoring::Softmax }, 0..8, 0, 37),
        (
            Size::Small,
            "DeepSeek, 32 held",
            Routing { experts: 256, top_k: 8, scoring: sigmoid(8, 4, true) },
            64..96,
            1,
            37,
        ),
        (Size::Full, "DeepSeek", Routing { experts: 256, top_k: 8, scoring: sigmoid(8, 4, true) }, 0..256, 1, 2051),
        (Size::Small, "DeepSeek-V4", V4, 0..256, 0, 37),
        (Size::Full, "Kimi", Routing { experts: 384, top_k: 8, scoring: sigmoid(1, 1, true) }, 0..384, 1, 301),
        (Size::Full, "uneven groups", Routing { experts: 60, top_k: 6, scoring: sigmoid(3, 2, false) }, 0..60, 2, 301),
        (Size::Full, "Granite", Routing { experts: 32, top_k: 8, scoring: Scoring::Softmax }, 0..32, 0, 8191),
    ];
    let scores = [
        ("a bias near 40", Scores { bias_spread: 0.3, ..Scores::EVEN }),
        ("all scores negative", Scores { logit_centre: -4.0, bias_centre: -2.0, bias_spread: 0.05, dealt: false }),
    ];
    let mut cases =
        vec![Case::new("routing DeepSeek-V4, hashed".into(), Size::Small, |fixture| check_hashing(fixture, V4))];
    for (size, model, routing, local_experts, shared, tokens) in models {
        // A few tokens have a kernel of their own.
        for ((kind, scores), tokens) in scores.into_iter().flat_map(|it| [(it, 7), (it, 32), (it, tokens)]) {
            let local_experts = local_experts.clone();
            cases.push(Case::new(format!("routing {model}, {kind}, {tokens} tokens"), size, move |fixture| {
                check_routing(fixture, routing, (local_experts.clone(), shared), tokens, scores)
            }));
        }
    }
    cases
}

pub(crate) fn check_routing(
    fixture: &mut Fixture,
    routing: Routing,
    local_experts: (std::ops::Range<usize>, usize),
    tokens: usize,
    scores: Scores,
) -> Result<Expectation> {
    let random = RandomRouter::new(fixture, routing, local_experts, (tokens, Some(2)), scores)?;
    let (routes, groups) = random.router.sort(&mut fixture.queue, tokens, 8);
    Ok(Expectation::new(Cost::default(), move |read| {
        judge_tiles(read, routes, groups)?;
        judge_routes(read, routes, &random)
    }))
}

/// The first token id lists an expert twice.
pub(crate) fn check_hashing(fixture: &mut Fixture, routing: Routing) -> Result<Expectation> {
    let (token_ids, top_k) = ([4, 0, 2, 4, 1], routing.top_k);
    let mut table = Vec::from_iter((0..5 * top_k).map(|_| fixture.rng.usize(..routing.experts) as f32));
    table[0] = table[top_k - 1];
    let mut random =
        RandomRouter::new(fixture, routing, (0..routing.experts, 0), (token_ids.len(), None), Scores::EVEN)?;
    (random.router.bias, random.bias) = (Ptr::NULL, None);
    for (logits, id) in random.logits.chunks_mut(random.router.logits.stride).zip(token_ids) {
        let hashed = reference::hashed_logits(logits, &table[id as usize * top_k..][..top_k]);
        logits.copy_from_slice(&hashed);
    }
    let (ids, table) = (fixture.upload::<i32>(&token_ids)?, fixture.upload(&table)?);
    random.router.hash(&mut fixture.queue, token_ids.len(), ids, table);
    let (routes, _) = random.router.sort(&mut fixture.queue, token_ids.len(), 8);
    Ok(Expectation::new(Cost::default(), move |read| judge_routes(read, routes, &random)))
}

fn judge_routes(read: &Readback, routes: Routes, random: &RandomRouter) -> Result<f32> {
    let experts = read.values::<i32>(routes.experts, routes.tokens * routes.experts_per_token)?;
    let weights = read.values::<f32>(routes.weights, routes.tokens * routes.experts_per_token)?;
    let mut worst = 0f32;
    for (token, (experts, weights)) in
        experts.chunks(routes.experts_per_token).zip(weights.chunks(routes.experts_per_token)).enumerate()
    {
        let (wanted, wanted_weights): (Vec<_>, Vec<_>) =
            random.expected(token).into_iter().map(|(group, weight)| (group.map_or(-1, |g| g as i32), weight)).unzip();
        if experts != wanted {
            return Err(Error::Wrong(format!("token {token} chose the experts {experts:?}, not {wanted:?}")));
        }
        worst = worst.max(row_error(weights, &wanted_weights));
    }
    Ok(worst)
}

/// Every routed pair has one row, in a tile of its expert, and no other row holds a pair.
fn judge_tiles(read: &Readback, routes: Routes, groups: ExpertTiles) -> Result<()> {
    let experts = read.values::<i32>(routes.experts, routes.tokens * routes.experts_per_token)?;
    let places = read.values::<i32>(groups.places, experts.len())?;
    let tiles = read.values::<[i32; 2]>(groups.tiles, groups.max_tiles)?;
    let used = (read.values::<i32>(groups.tile_count, 1)?[0] as usize).min(groups.max_tiles);
    let pairs = read.values::<i32>(groups.pairs, used * groups.tile_tokens)?;
    let placed_rightly = |(pair, (&expert, &place)): (usize, (&i32, &i32))| {
        let tile = place as usize / groups.tile_tokens;
        let row = place % groups.tile_tokens as i32;
        let in_its_tile = || tiles[tile][0] == expert && row < tiles[tile][1];
        if expert < 0 { place == -1 } else { pairs.get(place as usize) == Some(&(pair as i32)) && in_its_tile() }
    };
    let routed = experts.iter().filter(|&&expert| expert >= 0).count();
    let whole = experts.iter().zip(&places).enumerate().all(placed_rightly)
        && pairs.iter().filter(|&&pair| pair != -1).count() == routed
        && tiles.iter().map(|tile| tile[1] as usize).sum::<usize>() == routed;
    whole.then_some(()).ok_or_else(|| Error::Wrong("the pairs are not sorted into their experts' tiles".into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::Memory;
    use crate::ops::queue::WorkspaceSize;

    /// The fewest and the most tokens that one of DeepSeek's experts gets, where the mean is 256.
    fn extreme_loads(scores: Scores) -> (usize, usize) {
        let scoring = Scoring::GroupedSigmoid { groups: 1, kept_groups: 1, normalise: true, scale: 2.5 };
        let card = Card::named("h100").unwrap();
        let routing = Routing { experts: 256, top_k: 8, scoring };
        let mut fixture = Fixture::new(&card, Memory::dry(), WorkspaceSize::default(), 0).unwrap();
        let random = RandomRouter::new(&mut fixture, routing, (0..256, 0), (8192, None), scores).unwrap();
        let mut loads = [0; 256];
        (0..8192).flat_map(|token| random.expected(token)).for_each(|(expert, _)| loads[expert.unwrap()] += 1);
        (loads.into_iter().min().unwrap(), loads.into_iter().max().unwrap())
    }

    #[test]
    fn synthetic_routing_spreads_its_tokens_as_it_claims() {
        assert_eq!(extreme_loads(Scores::DEALT), (256, 256));
        let (fewest, most) = extreme_loads(Scores::EVEN);
        assert!(fewest > 160 && most < 352, "{fewest} to {most}");
        let (fewest, most) = extreme_loads(Scores::UNEVEN);
        assert!(fewest < 64 && (512..2048).contains(&most), "{fewest} to {most}");
    }
}

//! Collectives whose results each rank can judge, since all ranks draw all ranks' inputs from the same seed.

use octavo_ops::{Rank, SCALE_BLOCK};
use octavo_resolver::{AllReduceProblem, Card};

use super::dispatch::{self, DispatchShape};
use crate::driver::Ptr;
use crate::error::{Error, Result};
use crate::ops::comm::{CommShape, GatheredRows, PeerBuffers, RankGroup, Shares};
use crate::ops::norm::FusedAddNorm;
use crate::ops::tensor::{Fp8Rows, Logits, PartialSum};
use crate::verify::terms::Terms;
use crate::verify::{Fixture, Readback, normed_row, row_error, sampled_rows};

const EPSILON: f32 = 1e-6;
const SCALE: f32 = 0.75;
/// A mini model's hidden size, and a vocabulary that no number of ranks divides evenly.
pub(in crate::verify) const SMALL: (usize, usize) = (256, 1003);
/// DeepSeek-V3's hidden size and vocabulary.
pub(in crate::verify) const FULL: (usize, usize) = (7168, 129_280);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Exchange {
    /// Two all-reduces: one starts the residual, and the other adds to it. As in a step, several terms lie in
    /// scattered rows, and the norm is also stored as FP8 where a GEMM could take that.
    AllReduce {
        tokens: usize,
        terms: Terms,
    },
    /// The same as reduce-scatters, after which the ranks gather the residual and both outputs.
    ReduceScatter {
        tokens: usize,
        terms: Terms,
    },
    /// Of logits. If they are enough rows, each rank gets only its share, and all then gather a word for each row.
    AllGather {
        rows: usize,
    },
    /// With a part for each rank, or else one for all.
    AllToAll {
        rows: usize,
        is_parted: bool,
    },
    Dispatch(DispatchShape),
}

type Judge = Box<dyn Fn(&Readback) -> Result<f32>>;

/// What an exchange leaves on the device.
pub(in crate::verify) struct ExchangeOutput {
    pub(super) start: Ptr,
    pub(super) bytes: usize,
    /// Every rank of a tensor-parallel group must have the same bytes.
    pub(super) is_common: bool,
    pub(super) judge: Judge,
}

impl ExchangeOutput {
    pub(super) fn bytes(&self, read: &Readback) -> Result<Vec<u8>> {
        read.values(self.start, self.bytes)
    }

    pub(in crate::verify) fn worst_error(all: &[Self], read: &Readback) -> Result<f32> {
        all.iter().try_fold(0f32, |worst, output| Ok(worst.max((output.judge)(read)?)))
    }
}

/// An unconnected group for the custom all-reduce, as the rule of thumb would plan it.
pub(in crate::verify) fn group(card: &Card, rank: Rank, sizes: (usize, usize), ranks_share_cards: bool) -> RankGroup {
    let (hidden_size, vocabulary) = sizes;
    let problem = AllReduceProblem { ranks: rank.count, hidden_size, ranks_share_cards };
    RankGroup {
        shape: CommShape { rank, tp: rank.count, hidden_size, vocabulary, dispatched_experts: None },
        peers: Some(PeerBuffers::default()),
        ranks_share_cards,
        one_shot_max_tokens: problem.guess_one_shot_max_tokens(card),
    }
}

/// Queues the exchanges, each all-reduce and all-gather `repeats` times. The launches may be replayed.
pub(in crate::verify) fn queue(
    fixture: &mut Fixture,
    group: RankGroup,
    exchanges: &[Exchange],
    repeats: usize,
) -> Result<Vec<ExchangeOutput>> {
    let queue = |exchange: &Exchange| match *exchange {
        Exchange::AllReduce { tokens, terms } => {
            all_reduce(fixture, group.tensor_parallel(), (tokens, None), terms, repeats)
        }
        Exchange::ReduceScatter { tokens, terms } => {
            let shares = Shares::of_tokens(group.shape.tp_rank(), tokens);
            all_reduce(fixture, group.tensor_parallel(), (tokens, Some(shares)), terms, repeats)
        }
        Exchange::AllGather { rows } => all_gather(fixture, group.tensor_parallel(), rows, repeats),
        Exchange::AllToAll { rows, is_parted } => all_to_all(fixture, group.tensor_parallel(), rows, is_parted),
        Exchange::Dispatch(shape) => dispatch::queue(fixture, group, shape),
    };
    exchanges.iter().map(queue).collect()
}

fn all_reduce(
    fixture: &mut Fixture,
    group: RankGroup,
    (tokens, shares): (usize, Option<Shares>),
    terms: Terms,
    repeats: usize,
) -> Result<ExchangeOutput> {
    let CommShape { rank, hidden_size, .. } = group.shape;
    let first = terms.random(fixture, rank.count, tokens, hidden_size)?;
    let partial = move |rank: usize| PartialSum { rows: first.rows.skip(rank * tokens * terms.count), ..first };
    let residual = fixture.poisoned_rows(tokens, hidden_size)?;
    let output = fixture.poisoned_rows(tokens, hidden_size)?;
    let weight = fixture.random_norm_weight(hidden_size)?;
    let has_fp8 = fixture.queue.card.converts_fp8() && hidden_size.is_multiple_of(SCALE_BLOCK);
    let fp8_room = has_fp8.then(|| fixture.poisoned::<u8>(Fp8Rows::bytes(tokens, hidden_size))).transpose()?;
    let fp8_output = fp8_room.map(|start| Fp8Rows::at(start, tokens, hidden_size));
    for starts_residual in [true, false].repeat(repeats) {
        let norm = FusedAddNorm {
            tokens,
            partial: partial(rank.index),
            scale: SCALE,
            residual: Some(residual),
            starts_residual,
            weight,
            epsilon: EPSILON,
            output: Some(output),
            fp8_output,
        };
        fixture.queue.scope(|queue| match shares {
            Some(shares) => group.reduce_scatter_add_norm(queue, norm, shares),
            None => group.all_reduce_add_norm(queue, norm),
        });
    }
    if let Some(shares) = shares {
        let gathered = [residual, output].map(GatheredRows::bf16).into_iter().chain(fp8_output.map(GatheredRows::fp8));
        gathered.for_each(|rows| group.all_gather_rows(&mut fixture.queue, rows, shares));
    }
    let judge = move |read: &Readback| {
        let weight = read.values::<f32>(weight, hidden_size)?;
        let mut worst = 0f32;
        for token in sampled_rows(tokens, 8) {
            let mut sum = vec![0.0; hidden_size];
            for rank in 0..rank.count {
                let terms = read.partial(partial(rank), token)?;
                sum.iter_mut().zip(terms).for_each(|(sum, term)| *sum += 2.0 * SCALE * term);
            }
            let normed = read.row(output, token)?;
            worst = worst.max(row_error(&read.row(residual, token)?, &sum));
            worst = worst.max(row_error(&normed, &normed_row(&sum, &weight, EPSILON)?));
            if let Some(fp8) = fp8_output
                && !is_rounding_to_fp8(&read.fp8_row(fp8, token)?, &normed)
            {
                return Err(Error::Wrong(format!("row {token} of the FP8 output is no rounding of the bf16 one")));
            }
        }
        Ok(worst)
    };
    Ok(ExchangeOutput {
        start: output.start,
        bytes: tokens * hidden_size * size_of::<u16>(),
        is_common: true,
        judge: Box::new(judge),
    })
}

/// Whether each value is within half a step of E4M3. The reference's own rounding would not do: the sum's two
/// roundings to bf16 move too many near-ties.
fn is_rounding_to_fp8(fp8: &[f32], bf16: &[f32]) -> bool {
    /// Half a step of E4M3, and a whole one of bf16, as shares of a value.
    const RELATIVE: f32 = 1.0 / 16.0 + 1.0 / 128.0;
    /// More than a step between subnormals, as a share of the largest value under one scale.
    const SUBNORMAL: f32 = 1e-5;
    fp8.chunks(SCALE_BLOCK).zip(bf16.chunks(SCALE_BLOCK)).all(|(fp8, bf16)| {
        let peak = bf16.iter().fold(0f32, |peak, value| peak.max(value.abs()));
        fp8.iter().zip(bf16).all(|(fp8, bf16)| (fp8 - bf16).abs() <= RELATIVE * bf16.abs() + SUBNORMAL * peak)
    })
}

/// Must follow another exchange, as it follows the LM head in a step.
fn all_gather(fixture: &mut Fixture, group: RankGroup, rows: usize, repeats: usize) -> Result<ExchangeOutput> {
    let CommShape { rank, vocabulary, .. } = group.shape;
    let shard = group.shape.vocabulary_shard();
    let shard_stride = shard.next_multiple_of(4);
    let stride = vocabulary.next_multiple_of(4);
    let shards = fixture.random_floats(rank.count * rows * shard_stride, 1.0)?;
    let own = Logits { start: shards.add::<f32>(rank.index * rows * shard_stride), stride: shard_stride };
    let all = Logits { start: fixture.poisoned::<f32>(rows * stride)?, stride };
    let shares = group.shares_of_logits(rows);
    (0..repeats).for_each(|_| fixture.queue.scope(|queue| group.gather_logits(queue, own, (rows, shares), all)));
    let own_rows = shares.map_or(0..rows, Shares::own);
    // Each has a word like the inbox's mark for none, as token 0's key does.
    let key = |row: usize| (row as u64) << 32 | u64::from(u32::MAX);
    let keys =
        fixture.upload(&Vec::from_iter((0..rows).map(|row| if own_rows.contains(&row) { key(row) } else { 0 })))?;
    shares.inspect(|&shares| group.all_gather_rows(&mut fixture.queue, GatheredRows::exact::<u64>(keys), shares));
    let judge = move |read: &Readback| {
        if !read.values::<u64>(keys, rows)?.into_iter().eq((0..rows).map(key)) {
            return Err(Error::Wrong("the ranks' samples changed on their way".into()));
        }
        for index in sampled_rows(own_rows.len(), 4) {
            let row = own_rows.start + index;
            let of_rank = |rank| read.values::<u32>(shards.add::<f32>((rank * rows + row) * shard_stride), shard);
            let expected = (0..rank.count).map(of_rank).collect::<Result<Vec<_>>>()?.concat();
            if read.values::<u32>(all.skip(index).start, vocabulary)? != expected[..vocabulary] {
                return Err(Error::Wrong(format!("row {row} of the gathered logits differs from its parts")));
            }
        }
        Ok(0.0)
    };
    Ok(ExchangeOutput {
        start: all.start,
        bytes: rows * stride * size_of::<f32>(),
        is_common: shares.is_none(),
        judge: Box::new(judge),
    })
}

/// Must follow another exchange, like [`all_gather`].
fn all_to_all(fixture: &mut Fixture, group: RankGroup, rows: usize, is_parted: bool) -> Result<ExchangeOutput> {
    const WIDTH: usize = 4104;
    let rank = group.shape.rank;
    let parts = if is_parted { rank.count } else { 1 };
    let sent = fixture.random_rows(rank.count * rows * parts, WIDTH, 1.0)?;
    let all = fixture.poisoned_rows(rows * rank.count, WIDTH)?;
    let own = sent.skip(rank.index * rows * parts).start;
    group.all_to_all(&mut fixture.queue, own, [rows, parts, WIDTH * size_of::<u16>()], all.start);
    let judge = move |read: &Readback| {
        for (row, sender) in sampled_rows(rows, 4).into_iter().flat_map(|row| (0..rank.count).map(move |it| (row, it)))
        {
            if read.row(all, row * rank.count + sender)?
                != read.row(sent, (sender * rows + row) * parts + rank.index % parts)?
            {
                return Err(Error::Wrong(format!("row {row} of an all-to-all is not what rank {sender} sent")));
            }
        }
        Ok(0.0)
    };
    let bytes = rows * rank.count * WIDTH * size_of::<u16>();
    Ok(ExchangeOutput { start: all.start, bytes, is_common: !is_parted, judge: Box::new(judge) })
}

#[cfg(test)]
mod tests {
    use octavo_ops::reference::{round_bf16, round_to_fp8};

    use super::*;

    #[test]
    fn an_fp8_row_passes_only_if_it_is_whole_and_rightly_scaled() {
        let exact = Vec::from_iter((0..256u16).map(|index| f32::from(index).sin().powi(5)));
        let bf16 = Vec::from_iter(exact.iter().copied().map(round_bf16));
        let mut fp8 = round_to_fp8(&exact);
        assert!(is_rounding_to_fp8(&fp8, &bf16));
        assert!(!is_rounding_to_fp8(&Vec::from_iter(fp8.iter().map(|value| 1.04 * value)), &bf16));
        fp8[200] = f32::NAN;
        assert!(!is_rounding_to_fp8(&fp8, &bf16));
    }
}

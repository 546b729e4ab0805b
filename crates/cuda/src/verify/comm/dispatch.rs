//! A dispatch and a combine among ranks, with random rows in place of the experts' outputs.

use octavo_ops::Routing;

use super::exchange::ExchangeOutput;
use crate::driver::Ptr;
use crate::error::{Error, Result};
use crate::ops::comm::{CommShape, Piece, RankGroup};
use crate::ops::gemm::quantise;
use crate::ops::moe::Router;
use crate::ops::step::gather_rows;
use crate::ops::tensor::{Fp8Rows, Input, Logits, PartialSum, Rows};
use crate::verify::cases::moe::{RandomRouter, Scores};
use crate::verify::terms::Terms;
use crate::verify::{Fixture, Readback, row_error, sampled_rows};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DispatchShape {
    pub(crate) routing: Routing,
    /// Each rank's experts: an equal part of them, or a shard of all.
    pub(crate) local_experts: usize,
    pub(crate) is_fp8: bool,
    pub(crate) terms: Terms,
    pub(crate) traffic: Traffic,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Traffic {
    /// The turn decides which ranks are busy and which idle.
    Uneven {
        turn: usize,
    },
    Even {
        tokens: usize,
    },
}

pub(super) fn queue(fixture: &mut Fixture, group: RankGroup, shape: DispatchShape) -> Result<ExchangeOutput> {
    let DispatchShape { routing, local_experts, is_fp8, terms, traffic } = shape;
    let CommShape { rank, hidden_size: width, .. } = group.shape;
    // The busiest has more rows than blocks that wait for them, and its first is padding.
    let (sizes @ [busiest, ..], turn) = match traffic {
        Traffic::Uneven { turn } => ([group.problem().waiting_blocks(fixture.queue.card) + 3, 0, 5, 1], turn),
        Traffic::Even { tokens } => ([tokens; 4], 0),
    };
    let tokens = Vec::from_iter((0..rank.count).map(|it| sizes[((it + turn) % rank.count).min(3)]));
    let piece = Piece::cut(&tokens, tokens.iter().sum()).remove(0);
    let (total, first_own, own_rows) = (piece.total(), piece.start_of(rank.index), tokens[rank.index]);
    let padding = piece.start_of((rank.count - turn % rank.count) % rank.count);

    let all_rows = fixture.random_rows(total, width, 1.0)?;
    let mut all = Input { tokens: total, rows: all_rows, fp8: None };
    all.fp8 = is_fp8.then(|| quantise::fp8(&mut fixture.queue, all, false));
    let own = all.part(first_own..first_own + own_rows);
    let routes = RandomRouter::new(fixture, routing, (0..routing.experts, 0), (total, Some(padding)), Scores::EVEN)?;
    let Router { logits: all_logits, positions, .. } = routes.router;
    let first_local = rank.index * local_experts % routing.experts;
    let own_router = Router {
        local_experts: first_local..first_local + local_experts,
        logits: all_logits.skip(first_own),
        positions: positions.add::<i32>(first_own),
        ..routes.router.clone()
    };
    let first_partial = terms.random(fixture, rank.count, total, width)?;
    let partial =
        move |rank: usize| PartialSum { rows: first_partial.rows.skip(rank * total * terms.count), ..first_partial };
    let shared = fixture.random_rows(busiest, width, 1.0)?;
    let output = fixture.poisoned_rows(busiest, width)?;

    let dispatch = group.dispatch(&mut fixture.queue, &piece, own, &own_router);
    let (gathered, router) = dispatch.receive(&mut fixture.queue, &own_router);
    // Even traffic is for timing, and no other dispatch follows it.
    let is_last = matches!(traffic, Traffic::Even { .. });
    let gathered = if is_last { (gathered, router.logits) } else { copy(fixture, gathered, router.logits)? };
    dispatch.combine(&mut fixture.queue, &router, partial(rank.index), Some(shared), output);

    let goes_to_all = group.peers.is_none() || local_experts == routing.experts;
    let is_sent = move |row: usize, to: usize| {
        let mut experts = routes.expected(row).into_iter().filter_map(|(expert, _)| expert);
        experts.any(|expert| goes_to_all || expert / local_experts == to)
    };
    let judge = move |read: &Readback| {
        let token = |input: Input, logits: Logits, row: usize| {
            let values = input.fp8.map_or_else(|| read.row(input.rows, row), |fp8| read.fp8_row(fp8, row))?;
            Ok::<_, Error>((values, read.values::<u32>(logits.start.add::<f32>(row * logits.stride), routing.experts)?))
        };
        let compared = sampled_rows(total, 16);
        for (row, position) in read.values::<i32>(router.positions, total)?.into_iter().enumerate() {
            if (position >= 0) != is_sent(row, rank.index) {
                return Err(Error::Wrong(format!("token {row} went to other ranks than those of its experts")));
            }
            if position >= 0
                && compared.contains(&row)
                && token(gathered.0, gathered.1, row)? != token(all, all_logits, row)?
            {
                return Err(Error::Wrong(format!("token {row} changed on its way to rank {}", rank.index)));
            }
        }
        let mut worst = 0f32;
        for row in if own_rows > 0 { sampled_rows(own_rows, 8) } else { Vec::new() } {
            let mut sum = read.row(shared, row)?;
            for holder in (0..rank.count).filter(|&holder| is_sent(first_own + row, holder)) {
                sum.iter_mut()
                    .zip(read.partial(partial(holder), first_own + row)?)
                    .for_each(|(sum, term)| *sum += term);
            }
            worst = worst.max(row_error(&read.row(output, row)?, &sum));
        }
        Ok(worst)
    };
    let bytes = own_rows * width * size_of::<u16>();
    Ok(ExchangeOutput { start: output.start, bytes, is_common: false, judge: Box::new(judge) })
}

/// Reads the gathered tokens when the experts would, since the next dispatch overwrites them.
fn copy(fixture: &mut Fixture, input: Input, logits: Logits) -> Result<(Input, Logits)> {
    let (tokens, width) = (input.tokens, input.rows.width);
    let mut copied = |from: Ptr, rows: usize, row_bytes: usize| {
        let to = fixture.poisoned_rows(rows, row_bytes / size_of::<u16>())?;
        gather_rows(&mut fixture.queue, Rows { start: from, ..to }, None, to, rows);
        Ok::<_, Error>(to.start)
    };
    let start = match input.fp8 {
        Some(fp8) => copied(fp8.values, tokens.div_ceil(4), Fp8Rows::bytes(4, width))?,
        None => copied(input.rows.start, tokens, width * size_of::<u16>())?,
    };
    let fp8 = input.fp8.map(|_| Fp8Rows::at(start, tokens, width));
    let logits = Logits { start: copied(logits.start, tokens, logits.stride * size_of::<f32>())?, ..logits };
    Ok((Input { rows: Rows { start, ..input.rows }, fp8, ..input }, logits))
}

//! Exchanges whose results each rank can judge, since all ranks draw all ranks' inputs from the same seed.

use octavo_ops::Rank;

use crate::driver::Memory;
use crate::driver::Ptr;
use crate::error::{Error, Result};
use crate::ops::comm::{CommShape, INBOXES, PeerBuffers, TpGroup};
use crate::ops::norm::AddNorm;
use crate::ops::tensor::{Logits, PartialSum};
use crate::verify::{Case, Cost, Expectation, Fixture, Readback, Size, normed_row, row_error, sampled_rows};

const EPSILON: f32 = 1e-6;
const SCALE: f32 = 0.75;
/// The hidden size and the vocabulary, of a mini model and of DeepSeek-V3; the first does not divide evenly.
pub(crate) const SMALL: (usize, usize) = (256, 1003);
pub(crate) const FULL: (usize, usize) = (7168, 129_280);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Exchange {
    /// Two all-reduces: one starts the residual, and the other adds to it.
    Sums {
        tokens: usize,
        terms: usize,
    },
    Logits {
        rows: usize,
    },
}

type Judge = Box<dyn Fn(&Readback) -> Result<f32>>;

/// What an exchange leaves on the device.
pub(crate) struct Results {
    start: Ptr,
    bytes: usize,
    judge: Judge,
}

impl Results {
    pub(crate) fn bytes(&self, read: &Readback) -> Result<Vec<u8>> {
        read.values(self.start, self.bytes)
    }

    pub(crate) fn worst_error(all: &[Self], read: &Readback) -> Result<f32> {
        all.iter().try_fold(0f32, |worst, results| Ok(worst.max((results.judge)(read)?)))
    }
}

/// Queues each exchange `repeats` times. The launches may be replayed.
pub(crate) fn queue(
    fixture: &mut Fixture,
    group: TpGroup,
    exchanges: &[Exchange],
    repeats: usize,
) -> Result<Vec<Results>> {
    let queue = |exchange: &Exchange| match *exchange {
        Exchange::Sums { tokens, terms } => sums(fixture, group, tokens, terms, repeats),
        Exchange::Logits { rows } => logits(fixture, group, rows, repeats),
    };
    exchanges.iter().map(queue).collect()
}

fn sums(fixture: &mut Fixture, group: TpGroup, tokens: usize, terms: usize, repeats: usize) -> Result<Results> {
    let CommShape { rank, hidden, .. } = group.shape;
    let rows = fixture.random_rows(rank.count * tokens * terms, hidden, 1.0)?;
    let partial = move |rank: usize| PartialSum { terms, ..PartialSum::whole(rows.skip(rank * tokens * terms)) };
    let (residual, output) = (fixture.poisoned_rows(tokens, hidden)?, fixture.poisoned_rows(tokens, hidden)?);
    let weight = fixture.random_norm_weight(hidden)?;
    for starts_residual in [true, false].repeat(repeats) {
        let norm = AddNorm {
            tokens,
            partial: partial(rank.index),
            scale: SCALE,
            residual: Some(residual),
            starts_residual,
            weight,
            epsilon: EPSILON,
            output: Some(output),
            fp8_output: None,
        };
        fixture.queue.scope(|queue| group.add_norm(queue, norm));
    }
    let judge = move |read: &Readback| {
        let (weight, mut worst) = (read.values::<f32>(weight, hidden)?, 0f32);
        for token in sampled_rows(tokens, 8) {
            let mut sum = vec![0.0; hidden];
            for rank in 0..rank.count {
                let terms = read.partial(partial(rank), token)?;
                sum.iter_mut().zip(terms).for_each(|(sum, term)| *sum += 2.0 * SCALE * term);
            }
            worst = worst.max(row_error(&read.row(residual, token)?, &sum));
            worst = worst.max(row_error(&read.row(output, token)?, &normed_row(&sum, &weight, EPSILON)?));
        }
        Ok(worst)
    };
    Ok(Results { start: output.start, bytes: tokens * hidden * size_of::<u16>(), judge: Box::new(judge) })
}

/// Follows another exchange, as it follows the head's product in a step.
fn logits(fixture: &mut Fixture, group: TpGroup, rows: usize, repeats: usize) -> Result<Results> {
    let (CommShape { rank, vocabulary, .. }, share) = (group.shape, group.shape.share());
    let (own_stride, stride) = (share.next_multiple_of(4), vocabulary.next_multiple_of(4));
    let parts = fixture.random_floats(rank.count * rows * own_stride, 1.0)?;
    let own = Logits { start: parts.add::<f32>(rank.index * rows * own_stride), stride: own_stride };
    let all = Logits { start: fixture.poisoned::<f32>(rows * stride)?, stride };
    (0..repeats).for_each(|_| fixture.queue.scope(|queue| group.gather_logits(queue, own, rows, all)));
    let judge = move |read: &Readback| {
        for row in sampled_rows(rows, 4) {
            let part = |rank| read.values::<u32>(parts.add::<f32>((rank * rows + row) * own_stride), share);
            let expected = (0..rank.count).map(part).collect::<Result<Vec<_>>>()?.concat();
            if read.values::<u32>(all.start.add::<f32>(row * stride), vocabulary)? != expected[..vocabulary] {
                return Err(Error::Wrong(format!("row {row} of the gathered logits differs from its parts")));
            }
        }
        Ok(0.0)
    };
    Ok(Results { start: all.start, bytes: rows * stride * size_of::<f32>(), judge: Box::new(judge) })
}

/// Inboxes that hold nothing yet.
pub(crate) fn new_inboxes(memory: &mut Memory, shape: CommShape) -> Result<Ptr> {
    memory.filled(INBOXES * shape.inbox_bytes(), 0xff)
}

/// What one GPU can show alone. `octavo doctor -tp N` runs the same with real peers.
pub(crate) fn cases() -> Vec<Case> {
    let alone = |(size, sizes, most): (Size, (usize, usize), usize)| {
        Case::new(format!("all-reduce {} wide, with one rank", sizes.0), size, move |fixture| {
            let group = lone_rank(fixture, sizes, 1, 1 << 32)?;
            let sums = [(1, 9), (most, 2)].map(|(tokens, terms)| Exchange::Sums { tokens, terms });
            let results = queue(fixture, group, &[sums[0], sums[1], Exchange::Logits { rows: 3 }], 1)?;
            Ok(Expectation::new(Cost::default(), move |read| Results::worst_error(&results, read)))
        })
    };
    let absent = Case::new("all-reduce gives up on an absent rank".into(), Size::Small, |fixture| {
        let group = lone_rank(fixture, SMALL, 2, 0)?;
        let results = queue(fixture, group, &[Exchange::Sums { tokens: 1, terms: 2 }], 1)?;
        let report = group.peers.map_or(Ptr::NULL, |peers| peers.report);
        Ok(Expectation::new(Cost::default(), move |read| {
            let is_loud = read.values::<u32>(report, 1)? == [1] && Results::worst_error(&results, read)?.is_infinite();
            if is_loud { Ok(0.0) } else { Err(Error::Wrong("it was not reported, or left numbers behind".into())) }
        }))
    });
    [(Size::Small, SMALL, 1030), (Size::Full, FULL, 1100)].map(alone).into_iter().chain([absent]).collect()
}

/// The first of `ranks`, whose others never run.
fn lone_rank(fixture: &mut Fixture, sizes: (usize, usize), ranks: usize, patience_clocks: u64) -> Result<TpGroup> {
    let shape = CommShape { rank: Rank { index: 0, count: ranks }, hidden: sizes.0, vocabulary: sizes.1 };
    let (gave_up, report) = (fixture.memory.zeroed(4)?, fixture.memory.zeroed(4)?);
    let mut peers = PeerBuffers { gave_up, report, patience_clocks, ..PeerBuffers::default() };
    for inbox in &mut peers.inboxes[..ranks] {
        *inbox = new_inboxes(&mut fixture.memory, shape)?;
    }
    Ok(TpGroup { shape, peers: Some(peers), shares_card: false })
}

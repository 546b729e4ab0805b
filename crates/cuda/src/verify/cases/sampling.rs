//! Tokens against the reference's exactly, and log-probabilities to within rounding.

use std::sync::Arc;

use octavo_ops::Rope;
use octavo_ops::reference::{self, History};
use octavo_protocol::{Admission, Capacity, Logprobs, MAX_DRAFTS, Sampling, TokenId};
use rayon::prelude::*;

use crate::driver::Stream;
use crate::error::{Error, Result};
use crate::ops::masks::{MaskPlace, MaskTable};
use crate::ops::sampling::{LogprobsQuery, LogprobsReport, SampleParams, Sampler};
use crate::ops::step::{Slot, Slots};
use crate::ops::tensor::Logits;
use crate::verify::{Case, Cost, Expectation, Fixture, Size, sampled_rows};

const HEAD_SCALE: f32 = 0.5;
const JUDGED_ROWS: usize = 32;
const LOGPROB_LIMIT: f32 = 1e-4;

pub(crate) fn cases() -> Vec<Case> {
    let case = |size, kind: &str, rows, vocabulary, row: fn(&mut SamplingRow, usize)| {
        Case::new(format!("sampling {kind}, {rows} x {vocabulary}"), size, move |fixture| {
            check_sampling(fixture, rows, vocabulary, row)
        })
    };
    let mut cases = vec![
        every_setting_case(Size::Small, 32, 1003),
        case(Size::Small, "every setting", 3, 4501, |row, index| every_setting(row, 5 * index + 1)),
        case(Size::Small, "cut-offs", 8, 9001, thresholds),
        case(Size::Full, "cut-offs", 32, 32_000, thresholds),
        every_setting_case(Size::Full, 32, 49_155),
        every_setting_case(Size::Full, 32, 163_840),
        case(Size::Timed, "plain", 1, 16_160, |_, _| ()),
    ];
    for (rows, vocabulary) in [(1, 129_280), (128, 128_256)] {
        cases.extend([
            case(Size::Timed, "plain", rows, vocabulary, |_, _| ()),
            case(Size::Timed, "top-p", rows, vocabulary, |row, _| {
                (row.sampling.temperature, row.sampling.top_p) = (0.6, 0.95);
                // A trained model's logits have a longer tail.
                row.logits.iter_mut().for_each(|logit| *logit *= 1.0 + logit.abs() / 8.0);
            }),
            case(Size::Timed, "top-p of flat logits", rows, vocabulary, |row, _| row.sampling.top_p = 0.95),
            case(Size::Timed, "top-k and top-p", rows, vocabulary, |row, _| {
                (row.sampling.top_k, row.sampling.top_p) = (20, 0.95);
            }),
            case(Size::Timed, "20 logprobs", rows, vocabulary, |row, _| row.sampling.logprobs = Some(20)),
        ]);
    }
    cases
}

pub(crate) fn every_setting_case(size: Size, rows: usize, vocabulary: usize) -> Case {
    let name = format!("sampling every setting, {rows} x {vocabulary}");
    Case::new(name, size, move |fixture| check_sampling(fixture, rows, vocabulary, every_setting))
}

/// One sequence about to draw.
#[derive(Default)]
struct SamplingRow {
    /// The logits before the LM head's scale.
    logits: Vec<f32>,
    sampling: Sampling,
    prompt: Vec<TokenId>,
    output: Vec<TokenId>,
    drafts: Vec<TokenId>,
    mask: Option<Vec<u32>>,
}

/// Each setting is strong enough, and aimed at tokens likely enough, that ignoring it changes the token.
fn every_setting(row: &mut SamplingRow, index: usize) {
    let words = row.logits.len().div_ceil(32);
    let last = row.logits.len() - 1;
    let best: Vec<_> = reference::logprobs(&row.logits, 0, 8).top.iter().map(|&(token, _)| token).collect();
    let SamplingRow { logits, sampling, prompt, output, drafts, mask } = row;
    sampling.logprobs = [None, Some(20), Some(0), Some(3), Some(20)][index % 5];
    sampling.temperature = [0.0, 1.7, 0.6, 1.0][index / 16 % 4];
    match index % 16 {
        0 => (sampling.temperature, sampling.top_k) = (50.0, 3),
        1 => (sampling.temperature, sampling.top_p) = (3.0, 0.3),
        2 => (sampling.temperature, sampling.min_p) = (4.0, 0.7),
        3 => (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p) = (2.0, 40, 0.2, 0.01),
        4 => (sampling.temperature, sampling.top_p, sampling.top_k) = (1e-30, 0.9, last + 1),
        5 => sampling.logit_bias = vec![(last as TokenId, 100.0), (best[0], f32::NEG_INFINITY)],
        6 => (sampling.min_tokens, sampling.held_back, *drafts) = (3, best, vec![1, 2]),
        7 => (sampling.min_tokens, sampling.held_back, *drafts) = (2, best, vec![1, 2]),
        8 => (sampling.repetition_penalty, *prompt) = (2.0, best),
        9 => {
            (sampling.frequency_penalty, *output, *drafts) =
                (-1.5, vec![best[7]; MAX_DRAFTS - 1], vec![best[6]; MAX_DRAFTS])
        }
        10 => (sampling.presence_penalty, *output, *drafts) = (9.0, best[2..].into(), best[..2].into()),
        11 => (sampling.top_k, *mask) = (5, Some((0..words).map(|word| 1 << (word % 32)).collect())),
        12 => *mask = Some(vec![0; words]),
        13 => logits[last / 2] = if index < 16 { f32::NAN } else { f32::NEG_INFINITY },
        14 => logits.iter_mut().for_each(|logit| *logit = logit.round().min(6.0)),
        _ => {
            logits.iter_mut().for_each(|logit| *logit = (*logit / 4.0).round());
            (sampling.temperature, sampling.top_k, sampling.top_p) = (1.0, 30, 0.5);
        }
    }
}

/// Top-k and top-p thresholds within the kernel's shortlist, below it, and among more ties than it holds.
fn thresholds(row: &mut SamplingRow, index: usize) {
    let settings = [(1.0, 50, 0.5), (0.5, 0, 0.6), (9.0, 0, 0.5), (9.0, 5000, 1.0), (9.0, 5000, 0.1), (0.5, 5000, 0.7)];
    (row.sampling.temperature, row.sampling.top_k, row.sampling.top_p) = settings[index % settings.len()];
    if index % 8 >= 6 {
        row.logits.iter_mut().for_each(|logit| *logit = logit.min(-1.0));
    }
}

impl SamplingRow {
    fn random(rng: &mut fastrand::Rng, vocabulary: usize) -> Self {
        let bell = |_| bytemuck::cast::<_, [i16; 4]>(rng.u64(..)).map(f32::from).iter().sum::<f32>() / 8192.0;
        let logits = (0..vocabulary).map(bell).collect();
        let sampling = Sampling { seed: rng.u64(..), ..Sampling::default() };
        Self { logits, sampling, prompt: vec![0; rng.usize(1..100)], ..Self::default() }
    }

    fn admission(&self, slot: usize) -> Admission {
        let tokens = [self.prompt.as_slice(), &self.output].concat().into();
        Admission {
            slot,
            tokens,
            prompt_len: self.prompt.len(),
            sampling: Arc::new(self.sampling.clone()),
            duplicate: None,
        }
    }

    fn slot(&self) -> Slot {
        let draft = |index: usize| self.drafts.get(index.wrapping_sub(1)).map_or(0, |&token| token as i32);
        Slot { position: (self.prompt.len() + self.output.len() - 1) as i32, tokens: std::array::from_fn(draft) }
    }

    fn judge(&self, winner: u64, report: Option<Logprobs>) -> Result<(), String> {
        let logits: Vec<_> = self.logits.iter().map(|logit| HEAD_SCALE * logit).collect();
        let tokens = [self.prompt.as_slice(), &self.output, &self.drafts].concat();
        let history = History { tokens: &tokens, prompt_len: self.prompt.len() };
        let expected = reference::sample(&logits, &self.sampling, history, tokens.len(), self.mask.as_deref());
        let drawn = token_of_key(winner);
        if drawn != expected {
            return Err(format!("it drew {drawn:?}, not {expected:?}"));
        }
        let alternatives = self.sampling.logprobs.filter(|_| logits.iter().all(|logit| logit.is_finite()));
        let expected = alternatives.map(|top| reference::logprobs(&logits, drawn.unwrap_or(0), top));
        match (&report, &expected) {
            (None, None) => Ok(()),
            (Some(report), Some(expected)) if are_close(report, expected) => Ok(()),
            _ => Err(format!("it reported {report:?}, not {expected:?}")),
        }
    }
}

/// See `winning_token` in `kernels/sampling/sample.cuh`.
fn token_of_key(key: u64) -> Option<TokenId> {
    const FINITE: std::ops::Range<u64> = 0x0080_0000..0xff80_0000;
    FINITE.contains(&(key >> 32)).then_some(!(key as u32))
}

fn are_close(got: &Logprobs, expected: &Logprobs) -> bool {
    let near = |a: f32, b: f32| (a - b).abs() <= LOGPROB_LIMIT;
    (got.rank, got.top.len()) == (expected.rank, expected.top.len())
        && near(got.logprob, expected.logprob)
        && got.top.iter().zip(&expected.top).all(|(got, expected)| got.0 == expected.0 && near(got.1, expected.1))
}

pub(super) fn write_masks(stream: &Stream, slots: &Slots, capacity: &Capacity, places: &[MaskPlace]) -> Result<()> {
    let mut words = vec![0; MaskTable::most_bytes(capacity) / size_of::<u32>()];
    slots.sequences.masks.encode(places, &mut words);
    stream.write(slots.sequences.masks.start, &words)
}

fn check_sampling(
    fixture: &mut Fixture,
    count: usize,
    vocabulary: usize,
    set_up: fn(&mut SamplingRow, usize),
) -> Result<Expectation> {
    let stride = vocabulary.next_multiple_of(4);
    let capacity = Capacity {
        dp_ranks: 1,
        pages: 0,
        page_tokens: 1,
        host_pages: 0,
        max_num_seqs: count,
        step_tokens: count,
        context_tokens: 1,
        vocabulary,
        draft_tokens: 0,
        window: None,
        window_parts: 1,
        pausable_layers: None,
    };
    let slots = Slots::new(&mut fixture.memory, &capacity, &Rope { frequencies: Vec::new(), gain: 1.0 })?;
    let logits = Logits { start: fixture.poisoned::<f32>(count * stride)?, stride };
    let mut rows = Vec::new();
    let mut draws = Vec::new();
    let mut queries = Vec::new();
    let mut masks = Vec::new();
    if let Some(gpu) = fixture.memory.gpu() {
        for slot in 0..count {
            let mut row = SamplingRow::random(&mut fixture.rng, vocabulary);
            set_up(&mut row, slot);
            let stream = gpu.stream();
            let admission = row.admission(slot);
            let draw = SampleParams::of(&admission, vocabulary)
                .after(row.drafts.len(), row.mask.is_some().then_some(masks.len()));
            stream.write(logits.start.add::<f32>(slot * stride), &row.logits)?;
            stream.write(slots.sequences.slots.add::<Slot>(slot), &[row.slot()])?;
            if draw.needs_adjustments() {
                slots.write_adjustments(stream, &admission)?;
            }
            masks.extend(row.mask.as_deref().map(|mask| MaskPlace::Only(mask.into())));
            draws.push(draw);
            queries.push(LogprobsQuery::drawn(row.sampling.logprobs, vocabulary));
            rows.push(row);
        }
        write_masks(gpu.stream(), &slots, &capacity, &masks)?;
    }

    let winners = fixture.poisoned::<u64>(count)?;
    let reports = fixture.poisoned::<LogprobsReport>(count)?;
    let draw_table = fixture.upload(&draws)?;
    let query_table = fixture.upload(&queries)?;
    let sampler = Sampler::new(logits, count, vocabulary, HEAD_SCALE);
    sampler.draw(&mut fixture.queue, draw_table, slots.sequences, winners);
    sampler.report(&mut fixture.queue, query_table, winners, reports);
    Ok(Expectation::new(Cost { bytes: count * vocabulary * size_of::<f32>(), ..Cost::default() }, move |read| {
        let winners = read.values::<u64>(winners, count)?;
        let reports = read.values::<LogprobsReport>(reports, count)?;
        let judge = |index: usize| {
            let verdict = rows[index].judge(winners[index], queries[index].answer(&reports[index]));
            verdict.map_err(|problem| Error::Wrong(format!("in row {index} {problem}")))
        };
        sampled_rows(count, JUDGED_ROWS).into_par_iter().try_for_each(judge).map(|()| 0.0)
    }))
}

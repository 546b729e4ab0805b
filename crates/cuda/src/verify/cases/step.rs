//! The kernels of `kernels/step/`, on one small step that has every kind of row.

use std::array::from_fn;
use std::fmt::Debug;
use std::sync::Arc;

use octavo_ops::Rope;
use octavo_protocol::{Admission, Capacity, Guess, PageDuplicate, Row, Sampling, Step, Work};
use octavo_resolver::ShortPrefills;

use super::sampling::write_masks;
use crate::error::{Error, Result};
use crate::ops::batch::PAGE_TOKENS;
use crate::ops::step::{Samples, Slot, Slots, copy_pages, fetch_tables, gather_rows};
use crate::runtime::input_batch::{InputBatch, SlotState};
use crate::verify::{Case, Cost, Expectation, Fixture, Size, row_error};

pub(crate) fn cases() -> Vec<Case> {
    let at_size = |(size, pairs, width)| {
        [
            Case::new(format!("step of every kind of row, {pairs} rotary pairs"), size, move |it| {
                mixed_step(it, pairs)
            }),
            Case::new(format!("step tables, and gathered rows of {width}"), size, move |it| copies(it, width)),
            Case::new(format!("step's copies of pages of {} values", 9 * width), size, move |it| {
                page_copies(it, 9 * width)
            }),
        ]
    };
    [(Size::Small, 20, 128), (Size::Full, 64, 7168)].into_iter().flat_map(at_size).collect()
}

fn expect<T: PartialEq + Debug>(what: &str, got: &[T], expected: &[T]) -> Result<()> {
    match got == expected {
        true => Ok(()),
        false => Err(Error::Wrong(format!("{what} are {got:?}, not {expected:?}"))),
    }
}

/// With two drafts each, slot 0 accepts both, slot 1 rejects its second, and slot 2 has only its first mask. Slot 3
/// has more prompt to come, slot 4 ends its prompt with logits that are not finite, and slot 5's masks are late. Slots 0
/// and 1 take their drafts from guesses.
fn mixed_step(fixture: &mut Fixture, rotary_pairs: i32) -> Result<Expectation> {
    const FAR: i32 = 150_000;
    /// Where the sliding window's pages begin.
    const WINDOW_PAGES: i32 = 20_000;
    let page_tokens = PAGE_TOKENS;
    let vocabulary = 100;
    let capacity = Capacity {
        dp_ranks: 1,
        pages: 0,
        page_tokens,
        host_pages: 0,
        max_num_seqs: 6,
        step_tokens: 32,
        context_tokens: 160_000,
        vocabulary,
        draft_tokens: 2,
        window: Some(128),
        window_parts: 1,
        pausable_layers: None,
    };
    let rope = Rope { frequencies: (0..rotary_pairs).map(|pair| 0.8f32.powi(pair)).collect(), gain: 1.25 };
    let slots = Slots::new(&mut fixture.memory, &capacity, &rope)?;
    let page = |slot: i32, index: i32| 6 * index + slot;
    if let Some(gpu) = fixture.memory.gpu() {
        let held = [(63, 10, 0), (FAR, 20, 0), (5, 30, 1), (0, 0, 0), (0, 0, 0), (9, 60, 1)];
        let held =
            held.map(|(position, token, rise)| Slot { position, tokens: from_fn(|at| token + rise * at as i32) });
        gpu.stream().write(slots.sequences.slots, &held)?;
        for slot in 0..6 {
            let pages: Vec<_> = (0..2_400).map(|index| page(slot, index) as u32).collect();
            let in_window = Vec::from_iter(pages.iter().map(|page| page + WINDOW_PAGES as u32));
            slots.append_pages(gpu.stream(), slot as usize, &mut [0; 2], [&pages, &in_window])?;
        }
    }
    let sampling = Arc::new(Sampling { presence_penalty: 1.0, ..Sampling::default() });
    let slot_state = |slot| {
        SlotState::of(
            &Admission { slot, tokens: [0].into(), prompt_len: 1, sampling: sampling.clone(), duplicate: None },
            vocabulary,
        )
    };
    let row = |slot, work| Row {
        slot,
        new_pages: Vec::new(),
        new_window_pages: Vec::new(),
        work,
        mask: (slot == 0).then(|| [0; 4].into()),
    };
    let rows = vec![
        row(3, Work::Prefill { start: 60, tokens: (40..49).collect(), next: Some(49), score: None }),
        row(4, Work::Prefill { start: 0, tokens: vec![50, 51], next: None, score: None }),
        row(0, Work::Decode { max_position: 63 }),
        row(1, Work::Decode { max_position: FAR as usize }),
        row(2, Work::Decode { max_position: 5 }),
        row(5, Work::Decode { max_position: 9 }),
    ];
    let guesses = vec![
        Guess { slot: 0, start: 56, tokens: (3..18).collect() },
        Guess { slot: 1, start: FAR as usize + 1, tokens: vec![21, 22] },
    ];
    let step = Step { rows, drafts: 2, guesses, awaited: vec![3, 4, 5], ..Step::default() };
    let mut inputs = InputBatch::new(
        &step,
        1,
        &Vec::from_iter((0..6).map(slot_state)),
        &capacity,
        ShortPrefills { tokens: 8, absorbed_tokens: 0 },
    );
    inputs.fill_awaited_masks(&[vec![None; 3], vec![Some([0; 4].into())], Vec::new()]);
    if let Some(gpu) = fixture.memory.gpu() {
        write_masks(gpu.stream(), &slots, &capacity, &inputs.masks)?;
    }
    let key = |token: i32| if token < 0 { u64::MAX } else { 0x8000_0000 << 32 | u64::from(!token as u32) };
    let winners = fixture.upload(&[11, 12, 13, 21, 77, 78, 31, 32, 33, 61, 62, 63, -1, -1, -1, -1].map(key))?;
    let draft_winners = fixture.upload(&[90, 91, 92, 93, 94, -1].map(key))?;
    let sampled = fixture.poisoned::<i32>(16)?;
    let drafts = fixture.poisoned::<u32>(6)?;

    let queue = &mut fixture.queue;
    let guesses = inputs.place(queue, false).guesses;
    let tables = inputs.place(queue, true);
    slots.take_guesses(queue, guesses, inputs.guesses.len());
    let batch = slots.begin_pass(queue, tables.entries, inputs.decodes, &inputs.chunks);
    let last_rows =
        slots.accept_tokens(queue, tables.sequences, 6, Samples { params: tables.sample_params, winners }, sampled);
    slots.keep_drafts(queue, Samples { params: tables.draft_params[0], winners: draft_winners }, 6, drafts);

    Ok(Expectation::new(Cost::default(), move |read| {
        let ints = |start| read.values::<i32>(start, batch.tokens);
        // Each sequence's slot, first position, first token and rows.
        let runs = [
            (0, 63, 10, 3),
            (1, FAR, 20, 3),
            (2, 5, 30, 3),
            (5, 9, 60, 3),
            (0, -1, 0, 3),
            (4, 0, 50, 2),
            (3, 60, 40, 9),
        ];
        let column = |value: &dyn Fn(i32, i32, i32) -> i32| {
            let run = |(slot, start, token, rows): (i32, i32, i32, i32)| {
                (0..rows).map(move |i| if start < 0 { value(0, -1, 0) } else { value(slot, start + i, token + i) })
            };
            runs.into_iter().flat_map(run).collect::<Vec<_>>()
        };
        let positions = column(&|_, position, _| position);
        let size = PAGE_TOKENS as i32;
        let cache_row = |slot, at, _| if at < 0 { -1 } else { page(slot, at / size) * size + at % size };
        expect("the positions", &ints(batch.positions)?, &positions)?;
        expect("the tokens", &ints(batch.token_ids)?, &column(&|_, _, token| token))?;
        expect("the slots", &ints(batch.slots)?, &column(&|slot, _, _| slot))?;
        expect("the cache rows", &ints(batch.cache_rows)?, &column(&cache_row))?;
        let window_row = |slot, at, _| if at < 0 { -1 } else { cache_row(slot, at, 0) + WINDOW_PAGES * size };
        expect("the window's cache rows", &ints(batch.window_rows)?, &column(&window_row))?;
        let next: Vec<_> =
            [11, 12, 13, 21, 77, 78, 31, 32, 33, 61, 62, 63, 0, 0, 0, 51, 0].into_iter().chain(41..50).collect();
        expect("the next tokens", &ints(slots.shifted(batch.clone()).token_ids)?, &next)?;
        expect("the last rows", &read.values(last_rows, 6)?, &[2, 4, 6, 9, 12, 16])?;

        let outputs =
            inputs.outputs(&read.values(sampled, 16)?, &[bytemuck::Zeroable::zeroed(); 16], &read.values(drafts, 6)?);
        let drafts: Vec<_> = outputs.iter().flat_map(|it| it.drafts.clone()).collect();
        expect("the reported drafts", &drafts, &[0, 90, 91, 92, 93])?;
        let outputs = outputs.iter().map(|it| (it.sampled.iter().map(|token| token.id).collect(), it.not_finite));
        let expected = [
            (vec![], false),
            (vec![], true),
            (vec![11, 12, 13], false),
            (vec![21, 77], false),
            (vec![31], false),
            (vec![], false),
        ];
        expect("the outputs", &outputs.collect::<Vec<_>>(), &expected)?;
        let held = read.values::<Slot>(slots.sequences.slots, 6)?;
        let held: Vec<_> = held.iter().map(|slot| [slot.position, slot.tokens[0], slot.tokens[1]]).collect();
        expect(
            "the slots' states",
            &held,
            &[[66, 13, 90], [FAR + 2, 77, 91], [6, 31, 92], [0, 0, 0], [2, 0, 0], [9, 60, 93]],
        )?;
        let counts = read.values::<[u32; 2]>(slots.adjustments(1), vocabulary)?;
        let counted: Vec<_> = (0..vocabulary).filter(|&token| counts[token] == [0, 1]).collect();
        expect("the counted tokens", &counted, &[21, 77])?;

        let angles = positions.iter().flat_map(|&at| rope.frequencies.iter().map(move |it| at.max(0) as f32 * it));
        let rotations: Vec<_> = angles.flat_map(|angle| [rope.gain * angle.cos(), rope.gain * angle.sin()]).collect();
        Ok(row_error(&read.values(batch.rotations, rotations.len())?, &rotations))
    }))
}

fn copies(fixture: &mut Fixture, width: usize) -> Result<Expectation> {
    const PICKED: [i32; 4] = [5, 0, 5, 2];
    let from = fixture.random_rows(6, width + 8, 1.0)?.columns(8, width);
    let (listed, first) = (fixture.poisoned_rows(4, width)?, fixture.poisoned_rows(4, width)?);
    let inbox = fixture.upload(&PICKED)?;
    let queue = &mut fixture.queue;
    let rows = queue.table(&[1; 4]);
    gather_rows(queue, from, Some(rows), listed, 4);
    gather_rows(queue, listed, None, first, 4);
    fetch_tables(queue, inbox);
    Ok(Expectation::new(Cost::default(), move |read| {
        let error = |index: usize| Ok(row_error(&read.row(first, index)?, &read.row(from, PICKED[index] as usize)?));
        (0..4).map(error).sum()
    }))
}

/// Two layers, with pages of different sizes. Two copies read one page, and the others stay as they were.
fn page_copies(fixture: &mut Fixture, page_values: usize) -> Result<Expectation> {
    const SOURCES: [u32; 6] = [4, 1, 1, 3, 4, 1];
    let moved = (0..).zip(SOURCES).filter(|(to, from)| to != from).map(|(to, from)| PageDuplicate { from, to });
    let numbered =
        |pages: [u32; 6], size: u32| Vec::from_iter(pages.into_iter().flat_map(|it| it * size..(it + 1) * size));
    let sizes = [page_values as u32, 64];
    let mut layers = Vec::new();
    for size in sizes {
        layers.push((fixture.upload(&numbered(from_fn(|page| page as u32), size))?, size as usize * size_of::<u32>()));
    }
    copy_pages(&mut fixture.queue, &layers, &Vec::from_iter(moved));
    Ok(Expectation::new(Cost::default(), move |read| {
        for (&(start, _), size) in layers.iter().zip(sizes) {
            let expected = numbered(SOURCES, size);
            let got = read.values::<u32>(start, expected.len())?;
            let wrong = got.iter().zip(&expected).filter(|(got, expected)| got != expected).count();
            expect("the wrong values", &[wrong], &[0])?;
        }
        Ok(0.0)
    }))
}

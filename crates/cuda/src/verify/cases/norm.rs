//! The fused residual add and RMSNorm, and the embedding lookup.

use octavo_ops::{Format, Matrix, SCALE_BLOCK, reference};
use octavo_resolver::Card;

use crate::error::Result;
use crate::ops::norm::{FusedAddNorm, embed};
use crate::ops::tensor::PartialSum;
use crate::verify::terms::Terms;
use crate::verify::{Case, Cost, Expectation, Fixture, Size, normed_row, row_error, sampled_rows};

const EPSILON: f32 = 1e-6;

pub(crate) fn cases(card: &Card) -> Vec<Case> {
    let shapes = [
        (Size::Small, 256, 5, Terms::bf16(1)),
        (Size::Small, 576, 3, Terms::bf16(5)),
        (Size::Small, 384, 3, Terms::int8(5)),
        (Size::Full, 1536, 77, Terms::bf16(1)),
        (Size::Full, 4096, 1001, Terms::bf16(2)),
        (Size::Timed, 7168, 1, Terms::bf16(1)),
        (Size::Timed, 7168, 8, Terms::bf16(9)),
        (Size::Timed, 7168, 8192, Terms::bf16(1)),
        (Size::Timed, 7168, 8192, Terms::bf16(9)),
        (Size::Timed, 7168, 8192, Terms::int8(9)),
    ];
    let has_fp8 = card.capability >= 89;
    let norms = shapes.map(|(size, width, tokens, terms)| {
        let name = format!("add-norm {width} wide, {terms}, {tokens} tokens");
        Case::new(name, size, move |fixture| {
            add_norm(fixture, tokens, width, terms, has_fp8 && width % SCALE_BLOCK == 0)
        })
    });
    let embeddings = [(Size::Small, 576), (Size::Full, 7168)]
        .map(|(size, width)| Case::new(format!("embed {width} wide"), size, move |fixture| embedding(fixture, width)));
    norms.into_iter().chain(embeddings).collect()
}

pub(crate) fn add_norm(
    fixture: &mut Fixture,
    tokens: usize,
    width: usize,
    terms: Terms,
    fp8: bool,
) -> Result<Expectation> {
    let partial = terms.random(fixture, 1, tokens, width)?;
    let residual = fixture.poisoned_rows(tokens, width)?;
    let output = fixture.poisoned_rows(tokens, width)?;
    let start = fixture.random_rows(tokens, width, 1.0)?;
    let weight = fixture.random_norm_weight(width)?;
    let fp8_output = fp8.then(|| fixture.queue.scratch_fp8(tokens, width));
    let residual_rows = Some(residual);
    let scale = 0.75;
    let first = FusedAddNorm {
        tokens,
        partial: PartialSum::whole(start),
        scale: 1.0,
        residual: residual_rows,
        starts_residual: true,
        weight,
        epsilon: EPSILON,
        output: None,
        fp8_output: None,
    };
    first.queue(&mut fixture.queue);
    fixture.end_setup();
    FusedAddNorm { partial, scale, starts_residual: false, output: Some(output), fp8_output, ..first }
        .queue(&mut fixture.queue);

    let term_bytes = 2 * if terms.is_int8 { partial.rows.stride } else { width };
    let cost = Cost { bytes: tokens * (terms.count * term_bytes + width * (6 + usize::from(fp8))), ..Cost::default() };
    Ok(Expectation::new(cost, move |read| {
        let weight = read.values::<f32>(weight, width)?;
        let mut worst = 0f32;
        for token in sampled_rows(tokens, 8) {
            let added = read.partial(partial, token)?;
            let sum: Vec<_> = read.row(start, token)?.iter().zip(added).map(|(old, new)| old + scale * new).collect();
            let normed = normed_row(&sum, &weight, EPSILON)?;
            worst = worst.max(row_error(&read.row(residual, token)?, &sum));
            worst = worst.max(row_error(&read.row(output, token)?, &normed));
            if let Some(fp8) = fp8_output {
                worst = worst.max(row_error(&read.fp8_row(fp8, token)?, &reference::round_to_fp8(&normed)));
            }
        }
        Ok(worst)
    }))
}

pub(crate) fn embedding(fixture: &mut Fixture, width: usize) -> Result<Expectation> {
    let first_id = 100;
    let rows = 50;
    let ids = [100, 99, 149, 150, 123];
    let table = fixture.random_weight(Matrix::new(1, rows, width, Format::Bf16))?;
    let on_device = fixture.upload(&ids)?;
    let output = fixture.poisoned_rows(ids.len(), width)?;
    embed(&mut fixture.queue, ids.len(), on_device, table, first_id, output);
    Ok(Expectation::new(Cost::default(), move |read| {
        let table = read.weight(table, 0)?.rows(0..rows)?.to_vec2::<f32>()?;
        let mut worst = 0f32;
        for (token, id) in ids.into_iter().map(|id: i32| id as usize).enumerate() {
            let held = (first_id..first_id + rows).contains(&id);
            let expected = if held { table[id - first_id].clone() } else { vec![0.0; width] };
            worst = worst.max(row_error(&read.row(output, token)?, &expected));
        }
        Ok(worst)
    }))
}

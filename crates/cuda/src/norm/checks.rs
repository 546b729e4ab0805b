use octavo_ops::{Format, Matrix, SCALE_BLOCK, reference};
use octavo_resolver::Card;

use super::{AddNorm, embed};
use crate::checks::{Case, Scene, Size, Trial, Work, row_error, sampled_rows};
use crate::error::Result;
use crate::tensor::Partial;

const EPSILON: f32 = 1e-6;

pub(crate) fn cases(card: &Card) -> Vec<Case> {
    let shapes = [
        (Size::Small, 256, 5, 1),
        (Size::Small, 576, 3, 5),
        (Size::Full, 1536, 77, 1),
        (Size::Full, 4096, 1001, 2),
        (Size::Timed, 7168, 1, 1),
        (Size::Timed, 7168, 8, 9),
        (Size::Timed, 7168, 8192, 1),
        (Size::Timed, 7168, 8192, 9),
    ];
    let has_fp8 = card.capability >= 89;
    let norms = shapes.map(|(size, width, tokens, terms)| {
        let name = format!("add-norm {width} wide, {terms} terms, {tokens} tokens");
        Case::new(name, size, move |scene| add_norm(scene, tokens, width, terms, has_fp8 && width % SCALE_BLOCK == 0))
    });
    let embeddings = [(Size::Small, 576), (Size::Full, 7168)]
        .map(|(size, width)| Case::new(format!("embed {width} wide"), size, move |scene| embedding(scene, width)));
    norms.into_iter().chain(embeddings).collect()
}

pub(crate) fn add_norm(scene: &mut Scene, tokens: usize, width: usize, terms: usize, fp8: bool) -> Result<Trial> {
    let mut places: Vec<i32> = (0..(tokens * terms) as i32).collect();
    scene.rng.shuffle(&mut places);
    places[0] = -1;
    let places = (terms > 1).then(|| scene.upload(&places)).transpose()?;
    let partial = Partial { terms, places, ..Partial::whole(scene.random_rows(tokens * terms, width, 1.0)?) };
    let (residual, output) = (scene.poisoned_rows(tokens, width)?, scene.poisoned_rows(tokens, width)?);
    let (start, weight) = (scene.random_rows(tokens, width, 1.0)?, scene.random_norm_weight(width)?);
    let fp8_output = fp8.then(|| scene.queue.scratch_fp8(tokens, width));
    let (residual_rows, scale) = (Some(residual), 0.75);
    let first = AddNorm {
        tokens,
        partial: Partial::whole(start),
        scale: 1.0,
        residual: residual_rows,
        starts_residual: true,
        weight,
        epsilon: EPSILON,
        output: None,
        fp8_output: None,
    };
    first.queue(&mut scene.queue);
    scene.end_setup();
    AddNorm { partial, scale, starts_residual: false, output: Some(output), fp8_output, ..first }
        .queue(&mut scene.queue);

    let work = Work { bytes: tokens * width * (2 * terms + 6 + usize::from(fp8)), ..Work::default() };
    Ok(Trial::new(work, move |read| {
        let (weight, mut worst) = (read.values::<f32>(weight, width)?, 0f32);
        for token in sampled_rows(tokens, 8) {
            let added = read.partial(partial, token)?;
            let sum: Vec<_> = read.row(start, token)?.iter().zip(added).map(|(old, new)| old + scale * new).collect();
            let normed = reference::rms_norm(&sum, &weight, EPSILON);
            worst = worst.max(row_error(&read.row(residual, token)?, &sum));
            worst = worst.max(row_error(&read.row(output, token)?, &normed));
            if let Some(fp8) = fp8_output {
                worst = worst.max(row_error(&read.fp8_row(fp8, token)?, &reference::round_to_fp8(&normed)));
            }
        }
        Ok(worst)
    }))
}

pub(crate) fn embedding(scene: &mut Scene, width: usize) -> Result<Trial> {
    let (first_id, rows, ids) = (100, 50, [100, 99, 149, 150, 123]);
    let table = scene.random_weight(Matrix { groups: 1, rows, cols: width, format: Format::Bf16 })?;
    let (on_device, output) = (scene.upload(&ids)?, scene.poisoned_rows(ids.len(), width)?);
    embed(&mut scene.queue, ids.len(), on_device, table, first_id, output);
    Ok(Trial::new(Work::default(), move |read| {
        let (table, mut worst) = (read.weight(table, 0)?, 0f32);
        for (token, id) in ids.into_iter().map(|id: i32| id as usize).enumerate() {
            let held = (first_id..first_id + rows).contains(&id);
            let expected = if held { table.row(id - first_id) } else { vec![0.0; width] };
            worst = worst.max(row_error(&read.row(output, token)?, &expected));
        }
        Ok(worst)
    }))
}

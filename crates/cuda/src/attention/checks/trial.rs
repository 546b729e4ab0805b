//! Sets one step up and judges it: the cache must hold the new tokens, and the output must be attention over the cache.

use std::fmt;

use half::bf16;
use octavo_ops::reference::{attend, dot, rms_norm, rotate_halves, rotate_pairs, round_bf16};
use octavo_ops::{Attend, AttendLatent, CacheId, Columns, Format, Matrix, MatrixId, Rope, VectorId};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::Step;
use crate::attention::{Expansion, GroupedOperands, LATENT, LatentOperands, Method, PLAIN, ROTARY, VALUE};
use crate::batch::{Batch, Cache, PAGE_TOKENS};
use crate::checks::{Reader, Scene, Sequence, Trial, Work, row_error, sampled_rows};
use crate::error::{Error, Result};
use crate::tensor::Rows;

const EPSILON: f32 = 1e-6;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Heads {
    Grouped { heads: usize, kv_heads: usize, head_dim: usize },
    Latent { heads: usize, format: Format },
}

impl Heads {
    pub(super) fn family(self) -> &'static str {
        if matches!(self, Self::Grouped { .. }) { "gqa" } else { "mla" }
    }
}

impl fmt::Display for Heads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Grouped { heads, kv_heads, head_dim } => write!(f, "{heads}/{kv_heads} heads of {head_dim}"),
            Self::Latent { heads, .. } => write!(f, "{heads} heads"),
        }
    }
}

pub(super) struct Setting {
    pub(super) method: Method,
    pub(super) heads: Heads,
    pub(super) step: Step,
    /// Samples more, and fills the cache with NaN past each sequence's end.
    pub(super) thorough: bool,
}

impl Setting {
    pub(super) fn build(&self, scene: &mut Scene) -> Result<Trial> {
        match self.heads {
            Heads::Grouped { heads, kv_heads, head_dim } => self.grouped(scene, heads, kv_heads, head_dim),
            Heads::Latent { heads, format } => self.latent(scene, heads, format),
        }
    }

    fn grouped(&self, scene: &mut Scene, heads: usize, kv_heads: usize, head_dim: usize) -> Result<Trial> {
        let (batch, stage) = Stage::new(scene, self, head_dim, vec![head_dim; 2 * kv_heads])?;
        let (width, kv_width, scale) = (heads * head_dim, kv_heads * head_dim, 1.0 / (head_dim as f32).sqrt());
        let projected = scene.random_rows(batch.tokens, width + 2 * kv_width, 1.0)?;
        let operands = GroupedOperands {
            queries: projected.columns(0, width),
            keys: projected.columns(width, kv_width),
            values: projected.columns(width + kv_width, kv_width),
            output: scene.poisoned_rows(batch.tokens, width + 8)?.columns(8, width),
            cache: stage.cache,
        };
        let [queries, keys, values, output] = [UNUSED; 4];
        let op = Attend {
            queries,
            keys,
            values,
            heads,
            kv_heads,
            head_dim,
            softmax_scale: scale,
            cache: CacheId(0),
            output,
        };
        self.method.grouped(&mut scene.queue, &batch, &op, operands);

        let bytes = 2 * (2 * kv_width * stage.context_tokens() + 2 * (width + kv_width) * batch.tokens);
        let work = Work { bytes, bf16_flops: 4 * width * pairs(&stage.sequences), ..Work::default() };
        Ok(Trial::new(work, move |reader| {
            stage.judge(reader, operands.output, |slot, tokens| {
                let mut worst = 0f32;
                for kv_head in sampled_rows(kv_heads, 3) {
                    let keys = stage.read_plane(reader, slot, 2 * kv_head)?;
                    let values = stage.read_plane(reader, slot, 2 * kv_head + 1)?;
                    for &Token { row, position } in tokens {
                        let head_of = |rows: Rows, head| reader.row(rows.columns(head * head_dim, head_dim), row);
                        let rotated = |rows, head| -> Result<Vec<f32>> {
                            let mut values = head_of(rows, head)?;
                            rotate_halves(&mut values, &stage.rope, position);
                            Ok(values.into_iter().map(round_bf16).collect())
                        };
                        worst = worst.max(row_error(&keys[position], &rotated(operands.keys, kv_head)?));
                        worst = worst.max(row_error(&values[position], &head_of(operands.values, kv_head)?));
                        let (keys, values) = (slices(&keys[..=position]), slices(&values[..=position]));
                        for head in sampled_rows(heads / kv_heads, 3).iter().map(|at| kv_head * heads / kv_heads + at) {
                            let expected = attend(&rotated(operands.queries, head)?, &keys, &values, scale);
                            worst = worst.max(row_error(&head_of(operands.output, head)?, &expected));
                        }
                    }
                }
                Ok(worst)
            })
        }))
    }

    fn latent(&self, scene: &mut Scene, heads: usize, format: Format) -> Result<Trial> {
        const QUERY: usize = PLAIN + ROTARY;
        let (batch, stage) = Stage::new(scene, self, ROTARY, vec![LATENT, ROTARY])?;
        let op = AttendLatent {
            queries: UNUSED,
            latent: UNUSED,
            latent_norm: VectorId(0),
            epsilon: EPSILON,
            expand: MatrixId(0),
            heads,
            plain_dim: PLAIN,
            rotary_dim: ROTARY,
            value_dim: VALUE,
            latent_dim: LATENT,
            softmax_scale: 1.0 / (QUERY as f32).sqrt(),
            cache: CacheId(0),
            output: UNUSED,
        };
        let weight = scene.random_weight(Matrix { groups: 1, rows: heads * (PLAIN + VALUE), cols: LATENT, format })?;
        let operands = LatentOperands {
            queries: scene.random_rows(batch.tokens, heads * QUERY + 8, 1.0)?.columns(8, heads * QUERY),
            latent: scene.random_rows(batch.tokens, LATENT + ROTARY + 8, 1.3)?.columns(8, LATENT + ROTARY),
            output: scene.poisoned_rows(batch.tokens, heads * VALUE + 8)?.columns(8, heads * VALUE),
            latent_norm: scene.random_norm_weight(LATENT)?,
            expansion: Expansion::new(&mut scene.queue, &mut scene.memory, &op, weight)?,
            cache: stage.cache,
        };
        scene.end_setup();
        self.method.latent(&mut scene.queue, &batch, &op, operands);

        let values = (LATENT + ROTARY) * stage.context_tokens() + heads * (QUERY + VALUE) * batch.tokens;
        let products = pairs(&self.step.decodes) * (2 * LATENT + ROTARY)
            + pairs(&self.step.chunks) * (QUERY + VALUE)
            + batch.tokens * (PLAIN + VALUE) * LATENT;
        let work = Work { bytes: 2 * values + weight.matrix.bytes(), bf16_flops: 2 * heads * products, fp8_flops: 0 };
        Ok(Trial::new(work, move |reader| {
            let (weight, norm) = (reader.weight(weight, 0)?, reader.values(operands.latent_norm, LATENT)?);
            let rounded_row = |row| Vec::from_iter(weight.row(row).into_iter().map(round_bf16));
            let rows_of = |head: usize| Vec::from_iter((head * (PLAIN + VALUE)..).take(PLAIN + VALUE).map(rounded_row));
            let heads: Vec<_> = sampled_rows(heads, 4).into_par_iter().map(|head| (head, rows_of(head))).collect();
            stage.judge(reader, operands.output, |slot, tokens| {
                let mut cached = stage.read_plane(reader, slot, 0)?;
                cached.iter_mut().zip(stage.read_plane(reader, slot, 1)?).for_each(|(latent, key)| latent.extend(key));
                let mut worst = 0f32;
                for &Token { row, position } in tokens {
                    let mut new = reader.row(operands.latent, row)?;
                    rotate_pairs(&mut new[LATENT..], &stage.rope, position);
                    let (latent, key) = cached[position].split_at(LATENT);
                    worst = worst.max(row_error(latent, &rms_norm(&new[..LATENT], &norm, EPSILON)));
                    worst = worst.max(row_error(key, &new[LATENT..]));
                    let (queries, output) = (reader.row(operands.queries, row)?, reader.row(operands.output, row)?);
                    let errors = heads.par_iter().map(|(head, weights)| {
                        let mut query = queries[head * QUERY..][..QUERY].to_vec();
                        rotate_pairs(&mut query[PLAIN..], &stage.rope, position);
                        query.iter_mut().for_each(|value| *value = round_bf16(*value));
                        let expected = attend_absorbed(&query, weights, &cached[..=position], op.softmax_scale);
                        row_error(&output[head * VALUE..][..VALUE], &expected)
                    });
                    worst = worst.max(errors.reduce(|| 0.0, f32::max));
                }
                Ok(worst)
            })
        }))
    }
}

/// The kernels take their operands apart from the operation.
const UNUSED: Columns = Columns { buffer: octavo_ops::BufferId(0), first: 0, width: 0 };

/// One head of latent attention, from its rotated query and its rows of `kv_b_proj`.
fn attend_absorbed(query: &[f32], weights: &[Vec<f32>], cached: &[Vec<f32>], scale: f32) -> Vec<f32> {
    let (key_rows, value_rows) = weights.split_at(PLAIN);
    let absorb = |column: usize| key_rows.iter().zip(query).map(|(row, value)| row[column] * value).sum();
    let absorbed: Vec<f32> = (0..LATENT).map(absorb).chain(query[PLAIN..].iter().copied()).collect();
    let latents: Vec<_> = cached.iter().map(|token| &token[..LATENT]).collect();
    let mixed = attend(&absorbed, &slices(cached), &latents, scale);
    value_rows.iter().map(|row| dot(row, &mixed)).collect()
}

fn slices(rows: &[Vec<f32>]) -> Vec<&[f32]> {
    rows.iter().map(Vec::as_slice).collect()
}

/// Of a query and a key that it sees.
fn pairs(sequences: &[Sequence]) -> usize {
    sequences.iter().map(|sequence| sequence.tokens * (2 * sequence.start + sequence.tokens + 1) / 2).sum()
}

struct Token {
    row: usize,
    position: usize,
}

/// A step's sequences, by slot, and their cache.
struct Stage {
    sequences: Vec<Sequence>,
    tables: Vec<Vec<i32>>,
    padding_rows: std::ops::Range<usize>,
    plane_widths: Vec<usize>,
    cache: Cache,
    rope: Rope,
    thorough: bool,
}

impl Stage {
    fn new(scene: &mut Scene, setting: &Setting, rotated: usize, plane_widths: Vec<usize>) -> Result<(Batch, Self)> {
        let Setting { step, thorough, .. } = setting;
        let frequencies = (0..rotated / 2).map(|pair| 1e4f32.powf(-2.0 * pair as f32 / rotated as f32)).collect();
        let rope = Rope { frequencies, gain: 1.0 };
        let (batch, tables) = scene.batch(&step.decodes, step.padding, &step.chunks, &rope)?;
        let sequences = [&step.decodes[..], &step.chunks].concat();
        let (pages, width) = (tables.iter().map(Vec::len).sum::<usize>().max(1), plane_widths.iter().sum::<usize>());
        let start = if *thorough {
            let mut values = vec![bf16::NAN; pages * PAGE_TOKENS * width];
            for (sequence, table) in sequences.iter().zip(&tables) {
                for (position, plane) in
                    (0..sequence.start).flat_map(|at| (0..plane_widths.len()).map(move |p| (at, p)))
                {
                    let start = plane_start(&plane_widths, table[position / PAGE_TOKENS], plane);
                    for place in places(plane_widths[plane], position % PAGE_TOKENS) {
                        values[start + place] = bf16::from_f32(3.4 * (scene.rng.f32() - 0.5));
                    }
                }
            }
            scene.upload(&values)?
        } else {
            scene.random_rows(pages * PAGE_TOKENS, width, 1.0)?.start
        };
        let (cache, padding_rows) = (Cache { start, pages }, batch.decodes - step.padding..batch.decodes);
        Ok((batch, Self { sequences, tables, padding_rows, plane_widths, cache, rope, thorough: *thorough }))
    }

    fn context_tokens(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.start + sequence.tokens).sum()
    }

    /// The worst that `error` finds in some tokens of some slots.
    fn judge(&self, reader: &Reader, output: Rows, error: impl Fn(usize, &[Token]) -> Result<f32>) -> Result<f32> {
        for row in self.padding_rows.clone() {
            if !reader.row(output, row)?.iter().all(|value| value.is_finite()) {
                return Err(Error::Wrong(format!("padding row {row} is not finite")));
            }
        }
        let (slots, tokens) = if self.thorough { (8, 10) } else { (3, 3) };
        let slots = if self.sequences.is_empty() { Vec::new() } else { sampled_rows(self.sequences.len(), slots) };
        slots.into_iter().try_fold(0f32, |worst, slot| {
            let before: usize = self.sequences[..slot].iter().map(|sequence| sequence.tokens).sum();
            let first_row = before + if before < self.padding_rows.start { 0 } else { self.padding_rows.len() };
            let token = |index| Token { row: first_row + index, position: self.sequences[slot].start + index };
            let tokens: Vec<_> = sampled_rows(self.sequences[slot].tokens, tokens).into_iter().map(token).collect();
            Ok(worst.max(error(slot, &tokens)?))
        })
    }

    /// A row for each token of the slot's pages.
    fn read_plane(&self, reader: &Reader, slot: usize, plane: usize) -> Result<Vec<Vec<f32>>> {
        let width = self.plane_widths[plane];
        let read = |&page: &i32| {
            let start = self.cache.start.add::<bf16>(plane_start(&self.plane_widths, page, plane));
            reader.values::<bf16>(start, PAGE_TOKENS * width)
        };
        let pages = self.tables[slot].iter().map(read).collect::<Result<Vec<_>>>()?;
        let row =
            |at: usize| places(width, at % PAGE_TOKENS).map(|place| pages[at / PAGE_TOKENS][place].to_f32()).collect();
        Ok((0..pages.len() * PAGE_TOKENS).into_par_iter().map(row).collect())
    }
}

fn plane_start(widths: &[usize], page: i32, plane: usize) -> usize {
    PAGE_TOKENS * (page as usize * widths.iter().sum::<usize>() + widths[..plane].iter().sum::<usize>())
}

/// Where a plane holds each of a token's values, by `plane.cuh`.
fn places(width: usize, token: usize) -> impl Iterator<Item = usize> {
    (0..width).map(move |column| {
        let (piece, pair) = (column / 32 * 4 + column / 2 % 4, column / 8 % 4);
        token / 8 * 8 * width + piece / 8 * 512 + token % 8 * 64 + (piece ^ token) % 8 * 8 + 2 * pair + column % 2
    })
}

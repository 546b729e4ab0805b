//! Where a step's time goes, on random weights.
//!
//! Kernels overlap, so a launch is charged what it adds to a graph of all the launches before it.

use std::time::Duration;

use octavo_ops::{Op, Program};
use octavo_resolver::{Card, HEAD_TOKENS, Plan};

use super::{Model, Weights};
use crate::batch::{Cache, PAGE_TOKENS};
use crate::checks::{Bench, Scene, Sequence};
use crate::driver::Gpu;
use crate::error::Result;
use crate::launch::{Kernel, Launch};
use crate::tensor::Logits;

/// How many of the last layers the breakdown averages.
const LAYERS: usize = 4;

/// Sequences that each add `tokens` to a context; one token each makes a decode step.
#[derive(Clone, Copy, Debug)]
pub struct StepShape {
    pub sequences: usize,
    pub tokens: usize,
    pub context: usize,
}

#[derive(Debug)]
#[non_exhaustive]
pub struct Profile {
    /// From token ids to logits.
    pub total: Duration,
    /// Each launch of one layer, in microseconds. Noise can make a small one negative.
    pub layer: Vec<(String, f64)>,
}

pub struct Profiler(Bench);

impl Profiler {
    pub fn open(device: usize) -> Result<Self> {
        Bench::new(Gpu::open(device)?).map(Self)
    }

    pub fn card(&self) -> &Card {
        &self.0.gpu.card
    }

    pub fn profile(&mut self, program: &Program, plan: &Plan, shape: StepShape) -> Result<Profile> {
        let staged = self.0.stage(&|scene| random_step(scene, program, plan, shape), 0)?;
        let (bench, launches) = (&self.0, &staged.launches);
        let names: Vec<_> = launches.iter().map(name).collect();

        // A layer ends with an add-and-norm, and a model's last layers are alike.
        let end = launches.iter().rposition(|launch| launch.kernel.entry() == "add_norm").map_or(0, |last| last + 1);
        let repeats = |&length: &usize| names[end - length..end] == names[end - 2 * length..end - length];
        let length = (2..=end / 2).find(repeats).unwrap_or(end);
        let layers = LAYERS.min(program.caches.len() / 2).max(1);
        let first = end - layers * length;
        // One more layer fills the pipeline before them.
        let time_to =
            |end: usize| Ok(1e6 * bench.time_launches(&launches[first.saturating_sub(length)..end])?.as_secs_f64());
        let times = (first..=end).map(time_to).collect::<Result<Vec<_>>>()?;
        let added =
            |index: usize| (index..layers * length).step_by(length).map(|at| times[at + 1] - times[at]).sum::<f64>();
        let layer = (0..length).map(|index| (names[first + index].clone(), added(index) / layers as f64)).collect();
        Ok(Profile { total: bench.time_launches(launches)?, layer })
    }
}

fn name(launch: &Launch) -> String {
    let Kernel { file, constants } = &launch.kernel;
    let constant = |name| constants.iter().find(|constant| constant.0 == name).map(|constant| constant.1);
    let file = file.trim_end_matches(".cu");
    constant("N").zip(constant("K")).map_or(file.into(), |(rows, cols)| format!("{file} {rows}x{cols}"))
}

fn random_step(scene: &mut Scene, program: &Program, plan: &Plan, shape: StepShape) -> Result<()> {
    let biases: Vec<_> =
        program.all_ops().filter_map(|op| if let Op::Experts(op) = op { op.bias } else { None }).collect();
    let matrices = program
        .matrices
        .iter()
        .map(|&matrix| scene.random_weight(Weights::on_device(matrix)))
        .collect::<Result<_>>()?;
    let vector = |(id, &length): (usize, &usize)| {
        if biases.iter().any(|bias| bias.0 == id) {
            scene.random_floats(length, 0.002)
        } else {
            scene.random_norm_weight(length)
        }
    };
    let weights = Weights::from_parts(matrices, program.vectors.iter().enumerate().map(vector).collect::<Result<_>>()?);

    let sequences = vec![Sequence { start: shape.context, tokens: shape.tokens }; shape.sequences];
    let (decodes, chunks) = if shape.tokens == 1 { (&sequences[..], &[][..]) } else { (&[][..], &sequences[..]) };
    let (mut batch, tables) = scene.batch(decodes, 0, chunks, &program.rope)?;
    let ids: Vec<_> =
        (0..batch.tokens).map(|_| scene.rng.u32(..program.matrix(program.head.weight).rows as u32)).collect();
    batch.token_ids = scene.upload(&ids)?;

    let mut model = Model::new(&mut scene.memory, program, weights, plan, batch.tokens)?;
    let pages = tables.iter().map(Vec::len).sum();
    let cache =
        |&values: &usize| Ok(Cache { start: scene.random_rows(pages * PAGE_TOKENS, values, 1.0)?.start, pages });
    model.caches = program.caches.iter().map(cache).collect::<Result<_>>()?;
    scene.queue.launches.append(&mut model.finishing);
    scene.end_setup();

    model.forward(&mut scene.queue, &batch);
    let (rows, stride) =
        (shape.sequences.min(HEAD_TOKENS), program.matrix(program.head.weight).rows.next_multiple_of(4));
    let logits = Logits { start: scene.queue.scratch::<f32>(rows * stride), stride };
    model.logits(&mut scene.queue, model.hidden(), rows, logits);
    Ok(())
}

//! One step of a model on random weights and a random cache, for timing.

use octavo_ops::{Op, Program, VectorId};
use octavo_resolver::{HEAD_TOKENS, Plan};

use super::{Model, Weights};
use crate::batch::Batch;
use crate::checks::{Scene, Sequence};
use crate::error::Result;
use crate::queue::Queue;
use crate::tensor::Logits;

/// Sequences that each add `tokens` to a context; one token each makes a decode step.
#[derive(Clone, Copy, Debug)]
pub struct StepShape {
    pub sequences: usize,
    pub tokens: usize,
    pub context: usize,
}

pub(crate) struct RandomStep {
    model: Model,
    batch: Batch,
}

impl RandomStep {
    /// Queues the step, from token ids to logits.
    pub(crate) fn new(scene: &mut Scene, program: &Program, plan: &Plan, shape: StepShape) -> Result<Self> {
        let sequences = vec![Sequence { start: shape.context, tokens: shape.tokens }; shape.sequences];
        let (decodes, chunks) = sequences.split_at(if shape.tokens == 1 { shape.sequences } else { 0 });
        let (mut batch, tables) = scene.batch(decodes, 0, chunks, &program.rope)?;
        let vocabulary = program.matrix(program.head.weight).rows;
        let ids: Vec<_> = (0..batch.tokens).map(|_| scene.rng.u32(..vocabulary as u32)).collect();
        batch.token_ids = scene.upload(&ids)?;

        let weights = random_weights(scene, program)?;
        let mut model = Model::new(&mut scene.memory, program, weights, plan, batch.tokens)?;
        let pages = tables.iter().map(Vec::len).sum();
        let cache = |token_bytes| scene.random_cache(pages, token_bytes, plan.fp8_cache);
        model.caches = model.token_bytes().into_iter().map(cache).collect::<Result<_>>()?;
        scene.queue.launches.append(&mut model.finishing);
        scene.end_setup();

        model.forward(&mut scene.queue, &batch);
        let (rows, stride) = (shape.sequences.min(HEAD_TOKENS), vocabulary.next_multiple_of(4));
        let logits = Logits { start: scene.queue.scratch::<f32>(rows * stride), stride };
        model.logits(&mut scene.queue, model.hidden(), rows, logits);
        Ok(Self { model, batch })
    }

    /// Queues the same step's layers under another plan.
    pub(crate) fn requeue(&mut self, queue: &mut Queue, plan: Plan) {
        self.model.plan = plan;
        self.model.forward(queue, &self.batch);
    }
}

/// Small routing biases spread the tokens over the experts.
fn random_weights(scene: &mut Scene, program: &Program) -> Result<Weights> {
    let matrices = program.matrices.iter().map(|&matrix| scene.random_weight(Weights::on_device(matrix)));
    let matrices = matrices.collect::<Result<_>>()?;
    let is_bias = |id| program.all_ops().any(|op| matches!(op, Op::Experts(op) if op.bias == Some(VectorId(id))));
    let vector = |(id, &length): (usize, &usize)| {
        if is_bias(id) { scene.random_floats(length, 0.002) } else { scene.random_norm_weight(length) }
    };
    Ok(Weights::from_parts(matrices, program.vectors.iter().enumerate().map(vector).collect::<Result<_>>()?))
}

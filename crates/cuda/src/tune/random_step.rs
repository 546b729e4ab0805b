//! One step of a model on random weights and a random KV cache, for timing.

use octavo_ops::{KvSpec, Matrix, MatrixId, Op, Program, VectorId};
use octavo_resolver::{LM_HEAD_TOKENS, Plan, ShortPrefills};

use crate::error::Result;
use crate::lower::{DeviceWeights, LoweredModel};
use crate::ops::batch::{Batch, PAGE_TOKENS};
use crate::ops::comm::RankGroup;
use crate::ops::queue::Queue;
use crate::ops::tensor::Logits;
use crate::verify::{Fixture, SequenceShape};

/// Enough layers to pass DeepSeek's three dense layers, and to overflow L2.
const LAYERS: usize = 7;

/// Sequences that each add `tokens` to a context; one token each makes a decode step.
#[derive(Clone, Copy, Debug, Default)]
pub struct StepShape {
    pub sequences: usize,
    pub tokens: usize,
    pub context: usize,
}

impl StepShape {
    pub fn rows(self) -> usize {
        self.sequences * self.tokens
    }

    fn sequences(self) -> impl Iterator<Item = SequenceShape> {
        std::iter::repeat_n(SequenceShape { start: self.context, tokens: self.tokens }, self.sequences)
    }
}

pub(crate) struct RandomStep {
    model: LoweredModel,
    batch: Batch,
}

impl RandomStep {
    /// Queues a step of one kind of sequence, from token ids to logits.
    pub(crate) fn new(fixture: &mut Fixture, program: &Program, plan: &Plan, shape: StepShape) -> Result<Self> {
        Self::mixed(fixture, program, plan, StepShape::default(), shape, false)
    }

    /// Queues a step in which some sequences decode, with any drafts, beside others that prefill. A rank that
    /// `has_peers` runs its layers' collectives too.
    pub(crate) fn mixed(
        fixture: &mut Fixture,
        program: &Program,
        plan: &Plan,
        decoding: StepShape,
        prefilling: StepShape,
        has_peers: bool,
    ) -> Result<Self> {
        fixture.queue.constants = plan.constants;
        let mut decodes = Vec::from_iter(decoding.sequences());
        let mut chunks = Vec::new();
        for sequence in prefilling.sequences() {
            let rows = decodes.iter().map(|sequence| sequence.tokens).sum();
            let is_short = ShortPrefills::of(plan).takes(sequence.start, sequence.tokens, rows);
            if is_short { &mut decodes } else { &mut chunks }.push(sequence);
        }
        let (mut batch, tables) = fixture.batch(&decodes, 0, &chunks, &program.rope)?;
        let vocabulary = program.matrix(program.head.weight).rows;
        // Another rank's token would be all zeros here.
        let first_id =
            program.ops.iter().find_map(|op| if let Op::Embed(op) = op { Some(op.first_token) } else { None });
        let ids = (0..batch.tokens).map(|_| (first_id.unwrap_or(0) + fixture.rng.usize(..vocabulary)) as u32);
        let ids = Vec::from_iter(ids);
        batch.token_ids = fixture.upload(&ids)?;

        let weights = random_weights(fixture, program)?;
        let mut model = LoweredModel::new(&mut fixture.memory, program, weights, plan, batch.tokens)?;
        let mirrored = |comm| RankGroup::unconnected(program, comm).facing_mirrors(&mut fixture.memory);
        model.group = plan.comm.as_ref().filter(|_| has_peers).map(mirrored).transpose()?;
        let pages = tables.iter().map(Vec::len).sum();
        model.kv_caches = if let Some(packed) = &model.packed_pages {
            let sequences = [decodes, chunks].concat();
            let (_, pages) = fixture.window_tables(
                &mut batch,
                &sequences,
                KvSpec::of(program).window.unwrap_or(1),
                packed.window_parts,
            )?;
            vec![fixture.random_cache(pages, model.page_bytes() / PAGE_TOKENS, false)?; program.kv_caches.len()]
        } else {
            let cache = |token_bytes| fixture.random_cache(pages, token_bytes, plan.fp8_kv_cache);
            model.token_bytes().into_iter().map(cache).collect::<Result<_>>()?
        };
        fixture.queue.launches.append(&mut model.after_load);
        fixture.end_setup();

        model.forward(&mut fixture.queue, &batch);
        let rows = (decoding.rows() + prefilling.sequences).min(LM_HEAD_TOKENS);
        let stride = vocabulary.next_multiple_of(4);
        let logits = Logits { start: fixture.queue.scratch::<f32>(rows * stride), stride };
        model.logits(&mut fixture.queue, model.hidden(), rows, logits);
        Ok(Self { model, batch })
    }

    /// Queues the same step's layers under another plan.
    pub(crate) fn requeue(&mut self, queue: &mut Queue, plan: Plan) {
        self.model.plan = plan;
        self.model.forward(queue, &self.batch);
    }
}

/// All biases are kept small, which spreads the tokens over the experts.
fn random_weights(fixture: &mut Fixture, program: &Program) -> Result<DeviceWeights> {
    const BIAS: f32 = 0.002;
    let weight = |&matrix: &Matrix| {
        let mut weight = fixture.random_weight(DeviceWeights::on_device(matrix))?;
        if matrix.bias_count() > 0 {
            weight.bias = fixture.random_floats(matrix.bias_count(), BIAS)?;
        }
        Ok(weight)
    };
    let matrices = program.matrices.iter().map(weight).collect::<Result<_>>()?;
    let is_bias = |id| program.all_ops().any(|op| matches!(op, Op::Experts(op) if op.bias == Some(VectorId(id))));
    let vector = |(id, &length): (usize, &usize)| {
        if is_bias(id) { fixture.random_floats(length, BIAS) } else { fixture.random_norm_weight(length) }
    };
    Ok(DeviceWeights::from_parts(matrices, program.vectors.iter().enumerate().map(vector).collect::<Result<_>>()?))
}

/// The model's first layers. The rest of the model's weights shrink to nothing, so that any model fits the card.
pub(super) fn first_layers(program: &Program) -> Program {
    let norms = program.ops.iter().enumerate().filter(|(_, op)| op.is_all_reduce());
    let end = norms.map(|(index, _)| index + 1).nth(2 * LAYERS).unwrap_or(program.ops.len());
    let mut shortened = Program { ops: program.ops[..end].to_vec(), draft: None, ..program.clone() };
    let used: Vec<_> = shortened.ops.iter().flat_map(Op::matrices).chain([shortened.head.weight]).collect();
    for (id, matrix) in shortened.matrices.iter_mut().enumerate() {
        if !used.contains(&MatrixId(id)) {
            *matrix = Matrix { experts: 0, ..*matrix };
        }
    }
    shortened
}

//! The cards and operations for which there are no kernels at all.

use octavo_ops::{Op, Program, Scoring};

use crate::{PlanError, PlanInputs, attention};

/// The oldest cards with bf16 tensor cores and asynchronous copies.
const OLDEST_CAPABILITY: u32 = 80;

pub(crate) fn check(inputs: PlanInputs<'_>) -> Result<(), PlanError> {
    let PlanInputs { card, program, options, .. } = inputs;
    if card.capability < OLDEST_CAPABILITY {
        let fix = "use an A100 or newer, or pass --device cpu";
        return Err(PlanError(format!("{card} is older than sm_{OLDEST_CAPABILITY}, which the kernels need; {fix}")));
    }
    if options.fp8_kv_cache && !card.converts_fp8() {
        return Err(PlanError(format!("--kv-cache-dtype fp8 needs sm_89 or later, not {card}; leave the flag out")));
    }
    if options.fp8_kv_cache && program.all_ops().any(|op| matches!(op, Op::CompressedMqa(_))) {
        return Err(PlanError("--kv-cache-dtype fp8 is not built for compressed attention; leave the flag out".into()));
    }
    match program.all_ops().find_map(|op| refusal(program, op)) {
        Some(reason) => Err(PlanError(format!("this model cannot run on a GPU: {reason}; pass --device cpu"))),
        None => Ok(()),
    }
}

fn refusal(program: &Program, op: &Op) -> Option<String> {
    match op {
        Op::Embed(op) => program.matrix(op.table).format.is_quantised().then(|| "its embeddings are quantised".into()),
        Op::Experts(op) if op.routing.top_k + op.shared > 32 || op.local_experts.len() + op.shared > 1024 => {
            Some("it has more than 1,024 experts, or takes more than 32 for a token".into())
        }
        Op::Experts(op) if matches!(op.routing.scoring, Scoring::GroupedSigmoid { groups: 33.., .. }) => {
            Some("its experts form more than 32 groups".into())
        }
        Op::Linear(op) if op.output.width % 8 != 0 || op.output.first % 8 != 0 => {
            Some(format!("a projection is {} wide, which is not a multiple of 8", op.output.width))
        }
        Op::Gqa(op) => attention::gqa_refusal(op),
        Op::Mla(op) if program.matrix(op.kv_b_proj).format.is_four_bit() => {
            Some("its `kv_b_proj` has four-bit weights".into())
        }
        Op::Mla(op) => attention::mla_refusal(op),
        Op::CompressedMqa(op) => attention::compressed_refusal(op),
        Op::Experts(_) | Op::Linear(_) | Op::HyperConnection(_) | Op::AddNorm(_) | Op::Norm(_) | Op::Mlp(_) => None,
    }
}

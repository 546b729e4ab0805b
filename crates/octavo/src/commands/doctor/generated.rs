//! A narrow DeepSeek of random weights, in block FP8, that divides among a given number of ranks in every layout.

use std::path::Path;

use anyhow::Result;
use half::bf16;
use safetensors::tensor::{Dtype, TensorView};
use serde_json::json;

pub(super) const VOCABULARY: usize = 640;
const HIDDEN: usize = 256;
const BLOCK: usize = 128;
const Q_RANK: usize = 128;
const KV_RANK: usize = 512;
const TOP_K: usize = 2;
/// The root mean square of the E4M3 values from 1 to 2, which are all that a matrix holds.
const FP8_RMS: f32 = 1.466;

struct Checkpoint {
    rng: fastrand::Rng,
    tensors: Vec<(String, Dtype, Vec<usize>, Vec<u8>)>,
}

pub(super) fn write(folder: &Path, layers: usize, ranks: usize) -> Result<()> {
    let (heads, width, experts) = (2 * ranks, BLOCK * ranks, (2 * TOP_K).next_multiple_of(ranks));
    let config = json!({
        "architectures": ["DeepseekV3ForCausalLM"], "torch_dtype": "bfloat16", "vocab_size": VOCABULARY,
        "num_hidden_layers": layers, "hidden_size": HIDDEN, "rms_norm_eps": 1e-6, "max_position_embeddings": 4096,
        "rope_theta": 10_000, "num_attention_heads": heads, "num_key_value_heads": heads, "q_lora_rank": Q_RANK,
        "kv_lora_rank": KV_RANK, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "first_k_dense_replace": 1, "intermediate_size": width, "moe_intermediate_size": width,
        "n_routed_experts": experts, "n_shared_experts": 1, "num_experts_per_tok": TOP_K, "n_group": 1, "topk_group": 1,
        "norm_topk_prob": true, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "topk_method": "noaux_tc",
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]},
    });
    std::fs::write(folder.join("config.json"), config.to_string())?;

    let mut checkpoint = Checkpoint { rng: fastrand::Rng::with_seed(0), tensors: Vec::new() };
    // The branches of all layers together weigh about as much as the embedding.
    checkpoint.bf16("model.embed_tokens", [VOCABULARY, HIDDEN], (layers as f32).sqrt());
    checkpoint.norm("model.norm", HIDDEN);
    checkpoint.bf16("lm_head", [VOCABULARY, HIDDEN], (HIDDEN as f32).sqrt().recip());
    for layer in 0..layers {
        let name = |module: &str| format!("model.layers.{layer}.{module}");
        checkpoint.norm(&name("input_layernorm"), HIDDEN);
        checkpoint.fp8(&name("self_attn.q_a_proj"), [Q_RANK, HIDDEN]);
        checkpoint.norm(&name("self_attn.q_a_layernorm"), Q_RANK);
        checkpoint.fp8(&name("self_attn.q_b_proj"), [heads * 192, Q_RANK]);
        checkpoint.fp8(&name("self_attn.kv_a_proj_with_mqa"), [KV_RANK + 64, HIDDEN]);
        checkpoint.norm(&name("self_attn.kv_a_layernorm"), KV_RANK);
        checkpoint.fp8(&name("self_attn.kv_b_proj"), [heads * 256, KV_RANK]);
        checkpoint.fp8(&name("self_attn.o_proj"), [HIDDEN, heads * 128]);
        checkpoint.norm(&name("post_attention_layernorm"), HIDDEN);
        if layer == 0 {
            checkpoint.mlp(&name("mlp"), width);
            continue;
        }
        checkpoint.bf16(&name("mlp.gate"), [experts, HIDDEN], (HIDDEN as f32).sqrt().recip());
        // The bias alone chooses a layer's experts, so that no rounding can change the choice.
        let is_chosen = |expert: usize| (expert + layer * TOP_K) % experts < TOP_K;
        let bias = (0..experts).map(|expert| 2.0 * f32::from(is_chosen(expert)));
        checkpoint.f32(name("mlp.gate.e_score_correction_bias"), vec![experts], bias);
        checkpoint.mlp(&name("mlp.shared_experts"), width);
        (0..experts).for_each(|expert| checkpoint.mlp(&name(&format!("mlp.experts.{expert}")), width));
    }
    let views = checkpoint
        .tensors
        .iter()
        .map(|(name, dtype, shape, bytes)| Ok((name, TensorView::new(*dtype, shape.clone(), bytes)?)));
    Ok(safetensors::serialize_to_file(views.collect::<Result<Vec<_>>>()?, None, &folder.join("model.safetensors"))?)
}

impl Checkpoint {
    fn mlp(&mut self, module: &str, width: usize) {
        self.fp8(&format!("{module}.gate_proj"), [width, HIDDEN]);
        self.fp8(&format!("{module}.up_proj"), [width, HIDDEN]);
        self.fp8(&format!("{module}.down_proj"), [HIDDEN, width]);
    }

    /// A projection that keeps the size of its input's values.
    fn fp8(&mut self, module: &str, shape @ [rows, columns]: [usize; 2]) {
        const ONE: u8 = 0x38;
        const SIGN_AND_FRACTION: u8 = 0x87;
        let mut bytes = vec![0; rows * columns];
        self.rng.fill(&mut bytes);
        bytes.iter_mut().for_each(|byte| *byte = *byte & SIGN_AND_FRACTION | ONE);
        self.tensors.push((format!("{module}.weight"), Dtype::F8_E4M3, shape.into(), bytes));
        let blocks = shape.map(|size| size.div_ceil(BLOCK));
        let scales = Vec::from_iter((0..blocks[0] * blocks[1]).map(|_| 0.5 + self.rng.f32()));
        let scales = scales.into_iter().map(|scale| scale / FP8_RMS / (columns as f32).sqrt());
        self.f32(format!("{module}.weight_scale_inv"), blocks.into(), scales);
    }

    fn bf16(&mut self, module: &str, shape @ [rows, columns]: [usize; 2], deviation: f32) {
        let value = |_| bf16::from_f32((self.rng.f32() - 0.5) * 12f32.sqrt() * deviation).to_le_bytes();
        let bytes = (0..rows * columns).flat_map(value).collect();
        self.tensors.push((format!("{module}.weight"), Dtype::BF16, shape.into(), bytes));
    }

    fn norm(&mut self, module: &str, width: usize) {
        self.f32(format!("{module}.weight"), vec![width], std::iter::repeat_n(1.0, width));
    }

    fn f32(&mut self, name: String, shape: Vec<usize>, values: impl Iterator<Item = f32>) {
        self.tensors.push((name, Dtype::F32, shape, values.flat_map(f32::to_le_bytes).collect()));
    }
}

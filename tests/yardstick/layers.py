"""The tensors of each family that uses transformers' names, in the order in which they are drawn."""

import torch
from shapes import Config, has_indexer
from shard import RESIDUAL_GAIN, Shard


def routing_bias(shard: Shard, config: Config) -> torch.Tensor:
    return shard.gains.routing_bias_std * shard.normal(config["n_routed_experts"])


def deepseek_layer(shard: Shard, config: Config, layer: int) -> None:
    attention = f"model.layers.{layer}.self_attn"
    mlp = f"model.layers.{layer}.mlp"
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    nope = config["qk_nope_head_dim"]
    rope = config["qk_rope_head_dim"]
    value = config["v_head_dim"]
    if config["q_lora_rank"]:
        shard.linear(f"{attention}.q_a_proj", config["q_lora_rank"], hidden)
        shard.norm(f"{attention}.q_a_layernorm", config["q_lora_rank"])
        shard.linear(f"{attention}.q_b_proj", heads * (nope + rope), config["q_lora_rank"], shard.gains.query)
    else:
        shard.linear(f"{attention}.q_proj", heads * (nope + rope), hidden, shard.gains.query)
    shard.linear(f"{attention}.kv_a_proj_with_mqa", config["kv_lora_rank"] + rope, hidden)
    shard.norm(f"{attention}.kv_a_layernorm", config["kv_lora_rank"])
    shard.linear(f"{attention}.kv_b_proj", heads * (nope + value), config["kv_lora_rank"])
    shard.linear(f"{attention}.o_proj", hidden, heads * value, shard.gains.attention)
    if has_indexer(config, layer):
        shard.linear(
            f"{attention}.indexer.wq_b", config["index_n_heads"] * config["index_head_dim"], config["q_lora_rank"]
        )
        shard.linear(f"{attention}.indexer.wk", config["index_head_dim"], hidden)
        shard.norm(f"{attention}.indexer.k_norm", config["index_head_dim"])
        shard.bias(f"{attention}.indexer.k_norm.bias", config["index_head_dim"])
        shard.plain(f"{attention}.indexer.weights_proj", config["index_n_heads"], hidden, hidden**-0.5)
    if layer < config["first_k_dense_replace"]:
        shard.mlp(mlp, hidden, config["intermediate_size"])
        return
    shard.plain(f"{mlp}.gate", config["n_routed_experts"], hidden, hidden**-0.5)
    shard.tensors[f"{mlp}.gate.e_score_correction_bias"] = routing_bias(shard, config)
    shard.mlp(f"{mlp}.shared_experts", hidden, config["moe_intermediate_size"])
    for expert in range(config["n_routed_experts"]):
        shard.mlp(f"{mlp}.experts.{expert}", hidden, config["moe_intermediate_size"])


def gqa_layer(shard: Shard, config: Config, layer: int) -> None:
    name = f"model.layers.{layer}"
    hidden = config["hidden_size"]
    inner = config["intermediate_size"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shard.linear(f"{name}.self_attn.q_proj", hidden, hidden, shard.gains.query)
    shard.linear(f"{name}.self_attn.k_proj", kv_width, hidden)
    shard.linear(f"{name}.self_attn.v_proj", kv_width, hidden)
    shard.linear(f"{name}.self_attn.o_proj", hidden, hidden, shard.gains.attention)
    if config["model_type"] == "llama":
        shard.mlp(f"{name}.mlp", hidden, inner)
        return
    shard.plain(f"{name}.block_sparse_moe.gate", config["num_local_experts"], hidden, hidden**-0.5)
    for expert in range(config["num_local_experts"]):
        shard.mlp(f"{name}.block_sparse_moe.experts.{expert}", hidden, inner, ("w1", "w3", "w2"))


def granite_layer(shard: Shard, config: Config, layer: int) -> None:
    attention = f"model.layers.{layer}.self_attn"
    moe = f"model.layers.{layer}.block_sparse_moe"
    hidden = config["hidden_size"]
    inner = config["intermediate_size"]
    experts = config["num_local_experts"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    std = hidden**-0.5
    gain = RESIDUAL_GAIN / config["residual_multiplier"]
    shard.plain(f"{attention}.q_proj", hidden, hidden, 8 * std)  # Offsets the small attention multiplier.
    shard.plain(f"{attention}.k_proj", kv_width, hidden, std)
    shard.plain(f"{attention}.v_proj", kv_width, hidden, std)
    shard.plain(f"{attention}.o_proj", hidden, hidden, gain * std)
    shard.plain(f"{moe}.router.layer", experts, hidden, std)
    shard.tensors[f"{moe}.input_linear.weight"] = (shard.normal(experts, 2 * inner, hidden) * std).bfloat16()
    shard.tensors[f"{moe}.output_linear.weight"] = (shard.normal(experts, hidden, inner) * gain / inner**0.5).bfloat16()


def qwen3_layer(shard: Shard, config: Config, layer: int) -> None:
    attention = f"model.layers.{layer}.self_attn"
    mlp = f"model.layers.{layer}.mlp"
    hidden = config["hidden_size"]
    head = config["head_dim"]
    shard.linear(f"{attention}.q_proj", config["num_attention_heads"] * head, hidden)
    shard.linear(f"{attention}.k_proj", config["num_key_value_heads"] * head, hidden)
    shard.linear(f"{attention}.v_proj", config["num_key_value_heads"] * head, hidden)
    shard.linear(f"{attention}.o_proj", hidden, config["num_attention_heads"] * head, shard.gains.attention)
    shard.norm(f"{attention}.q_norm", head, shard.gains.query)
    shard.norm(f"{attention}.k_norm", head)
    shard.plain(f"{mlp}.gate", config["num_experts"], hidden, hidden**-0.5)
    for expert in range(config["num_experts"]):
        shard.mlp(f"{mlp}.experts.{expert}", hidden, config["moe_intermediate_size"])


def gpt_oss_layer(shard: Shard, config: Config, layer: int) -> None:
    attention = f"model.layers.{layer}.self_attn"
    mlp = f"model.layers.{layer}.mlp"
    hidden = config["hidden_size"]
    head = config["head_dim"]
    inner = config["intermediate_size"]
    experts = config["num_local_experts"]
    shard.biased(f"{attention}.q_proj", config["num_attention_heads"] * head, hidden, shard.gains.query)
    shard.biased(f"{attention}.k_proj", config["num_key_value_heads"] * head, hidden)
    shard.biased(f"{attention}.v_proj", config["num_key_value_heads"] * head, hidden)
    shard.biased(f"{attention}.o_proj", hidden, config["num_attention_heads"] * head, shard.gains.attention)
    shard.tensors[f"{attention}.sinks"] = (5 + shard.normal(config["num_attention_heads"])).bfloat16()
    shard.biased(f"{mlp}.router", experts, hidden)
    shard.mxfp4_experts(f"{mlp}.experts.gate_up_proj", experts, 2 * inner, hidden, shard.gains.inner)
    shard.mxfp4_experts(f"{mlp}.experts.down_proj", experts, hidden, inner, shard.gains.mlp / shard.gains.inner**2)


LAYERS = {
    "deepseek_v3": deepseek_layer,
    "deepseek_v32": deepseek_layer,
    "mixtral": gqa_layer,
    "llama": gqa_layer,
    "granitemoe": granite_layer,
    "qwen3_moe": qwen3_layer,
    "gpt_oss": gpt_oss_layer,
    "glm_moe_dsa": deepseek_layer,
}


def draft_parts(shard: Shard, config: Config, layer: int) -> None:
    """What DeepSeek's multi-token-prediction layer has beside a decoder layer."""
    name = f"model.layers.{layer}"
    hidden = config["hidden_size"]
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        shard.norm(f"{name}.{norm}", hidden)
    shard.plain(f"{name}.eh_proj", hidden, 2 * hidden, (2 * hidden) ** -0.5)


def ends(shard: Shard, config: Config) -> None:
    hidden = config["hidden_size"]
    shard.plain("model.embed_tokens", config["vocab_size"], hidden, 1 / config.get("embedding_multiplier", 1))
    shard.norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        shard.plain("lm_head", config["vocab_size"], hidden, hidden**-0.5)


def decoder_layer(shard: Shard, config: Config, layer: int) -> None:
    shard.norm(f"model.layers.{layer}.input_layernorm", config["hidden_size"])
    shard.norm(f"model.layers.{layer}.post_attention_layernorm", config["hidden_size"])
    LAYERS[config["model_type"]](shard, config, layer)
    if shard.draft:
        draft_parts(shard, config, layer)

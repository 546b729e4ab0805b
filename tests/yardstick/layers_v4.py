"""The tensors of DeepSeek-V4, which is published under names of its own."""

import torch
from layers import routing_bias
from shapes import Config
from shard import DEVICE, Shard

MLP_PARTS = "w1", "w3", "w2"


def mixer(shard: Shard, config: Config, name: str, outputs: int, scales: int) -> None:
    """What weighs the residual streams."""
    width = config["hc_mult"] * config["hidden_size"]
    shard.tensors[f"{name}_fn"] = shard.normal(outputs, width) * width**-0.5
    shard.tensors[f"{name}_base"] = 0.5 * shard.normal(outputs)
    shard.tensors[f"{name}_scale"] = 0.5 + shard.uniform(scales)


def block_mixer(shard: Shard, config: Config, name: str) -> None:
    streams = config["hc_mult"]
    mixer(shard, config, name, (2 + streams) * streams, 3)
    # Each stream goes mostly to the next: even mixing would make them all alike, and hide a transposed matrix.
    shard.tensors[f"{name}_base"][2 * streams :] += 2 * torch.eye(streams, device=DEVICE).roll(1, 1).flatten()


def compressor(shard: Shard, config: Config, name: str, ratio: int, head: int, gain: float = 1.0) -> None:
    hidden = config["hidden_size"]
    width = 2 * head if ratio == 4 else head
    shard.plain(f"{name}.wkv", width, hidden, hidden**-0.5)
    shard.plain(f"{name}.wgate", width, hidden, hidden**-0.5)
    shard.tensors[f"{name}.ape"] = shard.normal(ratio, width)
    shard.norm(f"{name}.norm", head, gain)


def attention(shard: Shard, config: Config, name: str, ratio: int) -> None:
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    head = config["head_dim"]
    rank = config["q_lora_rank"]
    # Queries are normed without a weight, so the gain goes on the keys. Those are the values too: wo_a takes it off.
    gain = shard.gains.query
    outer = config["o_groups"] * config["o_lora_rank"]
    shard.linear(f"{name}.wq_a", rank, hidden)
    shard.norm(f"{name}.q_norm", rank)
    shard.linear(f"{name}.wq_b", heads * head, rank)
    shard.linear(f"{name}.wkv", head, hidden)
    shard.norm(f"{name}.kv_norm", head, gain)
    shard.linear(f"{name}.wo_a", outer, heads * head // config["o_groups"], 1 / gain)
    shard.linear(f"{name}.wo_b", hidden, outer, shard.gains.attention)
    shard.tensors[f"{name}.attn_sink"] = 5 + shard.normal(heads)
    if ratio:
        compressor(shard, config, f"{name}.compressor", ratio, head, gain if ratio == 4 else gain * shard.gains.summary)
    if ratio == 4:
        shard.linear(f"{name}.indexer.wq_b", config["index_n_heads"] * config["index_head_dim"], rank)
        shard.plain(f"{name}.indexer.weights_proj", config["index_n_heads"], hidden, hidden**-0.5)
        compressor(shard, config, f"{name}.indexer.compressor", ratio, config["index_head_dim"])


def experts(shard: Shard, config: Config, name: str, hashed: bool) -> None:
    hidden = config["hidden_size"]
    inner = config["moe_intermediate_size"]
    count = config["n_routed_experts"]
    shard.plain(f"{name}.gate", count, hidden, hidden**-0.5)
    if hashed:  # A token's experts are distinct.
        choices = shard.uniform(config["vocab_size"], count).topk(config["num_experts_per_tok"])
        shard.tensors[f"{name}.gate.tid2eid"] = choices.indices
    else:
        shard.tensors[f"{name}.gate.bias"] = routing_bias(shard, config)
    shard.mlp(f"{name}.shared_experts", hidden, inner, MLP_PARTS)
    for expert in range(count):
        shard.mlp(f"{name}.experts.{expert}", hidden, inner, MLP_PARTS)


def draft_parts(shard: Shard, config: Config, name: str) -> None:
    hidden = config["hidden_size"]
    for norm in ("enorm", "hnorm", "norm"):
        shard.norm(f"{name}.{norm}", hidden)
    for projection in ("e_proj", "h_proj"):
        shard.linear(f"{name}.{projection}", hidden, hidden, 0.5**0.5)
    mixer(shard, config, f"{name}.hc_head", config["hc_mult"], 1)


def ends(shard: Shard, config: Config) -> None:
    hidden = config["hidden_size"]
    shard.plain("embed", config["vocab_size"], hidden, 1.0)
    mixer(shard, config, "hc_head", config["hc_mult"], 1)
    shard.norm("norm", hidden)
    shard.plain("head", config["vocab_size"], hidden, hidden**-0.5)


def decoder_layer(shard: Shard, config: Config, layer: int) -> None:
    name = f"mtp.{layer - config['num_hidden_layers']}" if shard.draft else f"layers.{layer}"
    for block in ("attn", "ffn"):
        block_mixer(shard, config, f"{name}.hc_{block}")
        shard.norm(f"{name}.{block}_norm", config["hidden_size"])
    attention(shard, config, f"{name}.attn", 0 if shard.draft else config["compress_ratios"][layer])
    experts(shard, config, f"{name}.ffn", hashed=layer < config["num_hash_layers"])
    if shard.draft:
        draft_parts(shard, config, name)

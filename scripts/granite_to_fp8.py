#!/usr/bin/env python3
"""Rewrites octavo's default model, a GraniteMoe, as a block-FP8 Mixtral checkpoint.

That gives the FP8 kernels trained weights, with real outliers and uneven routing, in 1.4 GB. Granite is Mixtral with
four multipliers, and each folds into the weights without changing the function. Needs torch and huggingface_hub.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/yardstick"))
from fp8_format import BLOCK_CONFIG, Tensors, block_tensors  # noqa: E402
from shapes import Config  # noqa: E402

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
COPIED = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"]
MULTIPLIERS = {"attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"}
QUANTISED = ("q_proj", "k_proj", "v_proj", "o_proj", "w1", "w2", "w3")


def fold_config(granite: Config) -> Config:
    """Multiplying the embeddings would untie them from the head, so the whole residual stream is divided instead.

    RMSNorm then gives the same result, if its epsilon is divided by the square.
    """
    kept = {key: value for key, value in granite.items() if key not in MULTIPLIERS}
    return kept | {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "sliding_window": None,
        "rms_norm_eps": granite["rms_norm_eps"] / granite["embedding_multiplier"] ** 2,
    }


def fold_weights(granite: Config, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Mixtral's weights by the name of their module. Those that take a multiplier become f32."""
    head_dim = granite["hidden_size"] // granite["num_attention_heads"]
    residual_gain = granite["residual_multiplier"] / granite["embedding_multiplier"]
    gains = {
        "q_proj": granite["attention_multiplier"] * head_dim**0.5,
        "o_proj": residual_gain,
        "norm": 1 / granite["logits_scaling"],
    }
    for name, weight in tensors.items():
        module = name.removesuffix(".weight")
        parent, _, leaf = module.rpartition(".")
        if leaf == "input_linear":
            for expert, gate_up in enumerate(weight):
                gate, up = gate_up.chunk(2)
                yield f"{parent}.experts.{expert}.w1", gate
                yield f"{parent}.experts.{expert}.w3", up
        elif leaf == "output_linear":
            for expert, down in enumerate(weight):
                yield f"{parent}.experts.{expert}.w2", down.float() * residual_gain
        elif leaf in gains:
            yield module, weight.float() * gains[leaf]
        else:
            yield module.replace("router.layer", "gate"), weight


def convert(source: Path, folder: Path, quantise: bool) -> None:
    granite = json.loads((source / "config.json").read_text())
    stored = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
    tensors: Tensors = {}
    for module, weight in fold_weights(granite, stored):
        if quantise and module.endswith(QUANTISED):
            tensors |= block_tensors(module, weight)
        else:
            tensors[f"{module}.weight"] = weight.clone()
    config = fold_config(granite) | ({"quantization_config": BLOCK_CONFIG} if quantise else {})
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for name in COPIED:
        shutil.copyfile(source / name, folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="to write")
    parser.add_argument("--source", type=Path, help=f"a folder that holds the model; default: download {MODEL}")
    parser.add_argument("--fold-only", action="store_true", help="do not quantise, so that it scores as Granite does")
    args = parser.parse_args()
    try:
        source = args.source or Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    except OSError as error:
        sys.exit(f"cannot download {MODEL}: {' '.join(str(error).split())}")
    convert(source, args.folder, quantise=not args.fold_only)


if __name__ == "__main__":
    main()

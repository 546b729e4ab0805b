#!/usr/bin/env python3
"""Copies a per-tensor FP8 checkpoint with GQA, moving its keys and values out of E4M3's range, and adds KV scales.

Queries and the output projection make up for it, so the model's function is unchanged. With an FP8 KV cache, a server
gives the original's results only if it reads those scales.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

# A power of two, so that nothing is rounded. Values near one then saturate E4M3, or fall among its last subnormals.
FACTOR = 2.0**9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a folder with one model.safetensors")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--omit-scales", action="store_true", help="to see what a server that ignored them would give")
    args = parser.parse_args()
    tensors = load_file(args.source / "model.safetensors")
    for layer in range(json.loads((args.source / "config.json").read_text())["num_hidden_layers"]):
        # Keys and values go opposite ways, and so do neighbouring layers, so that a scale in the wrong place shows.
        k_scale = FACTOR if layer % 2 == 0 else 1 / FACTOR
        v_scale = 1 / k_scale
        attention = f"model.layers.{layer}.self_attn"
        factors = {
            "k_proj.weight_scale": k_scale,
            "q_proj.weight_scale": 1 / k_scale,
            "v_proj.weight_scale": v_scale,
            "o_proj.input_scale": v_scale,
            "o_proj.weight_scale": 1 / v_scale,
        }
        for name, factor in factors.items():
            tensors[f"{attention}.{name}"] = tensors[f"{attention}.{name}"] * factor
        if not args.omit_scales:
            tensors[f"{attention}.k_scale"] = torch.tensor(k_scale)
            tensors[f"{attention}.v_scale"] = torch.tensor(v_scale)
    shutil.copytree(args.source, args.folder)
    save_file(tensors, args.folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()

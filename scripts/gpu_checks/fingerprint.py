"""Tells checkpoints apart, so that none is held to another's recordings."""

import hashlib
import json
from pathlib import Path

SAMPLE_BYTES = 256


def fingerprint(folder: Path) -> str:
    """A hash of the config, and of each tensor's name, type, shape and first bytes."""
    digest = hashlib.sha256(json.dumps(json.loads((folder / "config.json").read_text()), sort_keys=True).encode())
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            data_start = file.tell()
            for name, tensor in sorted(header.items()):
                start, end = tensor["data_offsets"]
                file.seek(data_start + start)
                digest.update(f"{name} {tensor['dtype']} {tensor['shape']}".encode())
                digest.update(file.read(min(end - start, SAMPLE_BYTES)))
    return digest.hexdigest()[:32]

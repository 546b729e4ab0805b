//! Hub download, config.json, safetensors and FP8 layouts.

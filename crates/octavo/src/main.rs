//! An OpenAI-compatible inference server for FP8 mixture-of-experts models.

fn main() {}

//! An executor that compiles a model for NVIDIA GPUs.

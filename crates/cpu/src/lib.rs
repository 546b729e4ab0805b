//! An executor that interprets a model on the CPU.

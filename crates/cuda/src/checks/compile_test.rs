//! Compiles every kernel for every architecture.

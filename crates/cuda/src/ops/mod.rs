//! Each operation as launches on a `queue`, with a module for each folder of `kernels/`. Nothing here runs a kernel.

pub(crate) mod attention;
pub(crate) mod batch;
pub(crate) mod comm;
pub(crate) mod gemm;
pub(crate) mod masks;
pub(crate) mod moe;
pub(crate) mod norm;
pub(crate) mod queue;
pub(crate) mod sampling;
pub(crate) mod step;
pub(crate) mod streams;
pub(crate) mod tensor;

//! What the resolver and the kernels know about a GPU.

/// A GPU, or the share of one that a rank may use.
#[derive(Clone, Debug, PartialEq)]
pub struct Card {
    pub name: String,
    /// Compute capability: 90 for 9.0.
    pub capability: u32,
    pub sms: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    pub memory_bytes: usize,
}

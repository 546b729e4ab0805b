//! Reading JSON schemas, for the grammars and for the parser.

pub(crate) mod tree;
mod types;

pub(crate) use types::JsonTypes;

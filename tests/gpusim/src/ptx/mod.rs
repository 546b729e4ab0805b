//! PTX text to a flat list of instructions over numbered registers.

mod link;
mod registers;
mod syntax;

pub(crate) use link::{Instruction, Operand, Program, Slot, link};
pub(crate) use syntax::{Space, parse};

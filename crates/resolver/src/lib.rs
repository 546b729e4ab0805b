//! Facts in, kernel plan and reasons out. Nothing here touches a GPU.

mod card;
mod choice;

pub use card::Card;
pub use choice::{Backend, Choice, Layer, Tile};

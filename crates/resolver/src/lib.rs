//! Facts in, kernel plan and reasons out. Nothing here touches a GPU.

mod card;
mod choice;
mod layers;
mod plan;
mod tiles;

pub use card::Card;
pub use choice::{Backend, Choice, Layer, Tile};
pub use layers::HEAD_TOKENS;
pub use plan::Plan;

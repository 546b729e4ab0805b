//! Facts in, kernel plan and reasons out. Nothing here touches a GPU.

mod card;
mod choice;
mod invariant;
mod layers;
mod plan;
mod resolve;
mod tiles;
mod tuned;

pub use card::Card;
pub use choice::{Backend, Choice, Layer, Tile};
pub use layers::HEAD_TOKENS;
pub use plan::{Attention, Family, Fault, LayerPlan, Plan, Range};
pub use resolve::{Facts, PlanError, Preferences, Wish, resolve};
pub use tuned::TunedConfig;

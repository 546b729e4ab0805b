//! The operations that models are written in, and their plain reference.

mod op;
mod program;
pub mod reference;
mod team;
mod weights;

pub use op::{AddNorm, Attend, AttendLatent, Embed, Experts, Mlp, Norm, Op, Project, Routing, Scoring};
pub use program::{BufferId, CacheId, Columns, Draft, Head, Program, Rank, Rope};
pub use team::{Nodes, Parts, Team, TeamError};
pub use weights::{Format, Matrix, MatrixId, SCALE_BLOCK, VectorId, WeightError, WeightSource};

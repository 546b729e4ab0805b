//! What can be shown with no GPU, at shapes that are too large for the simulator.

mod assembly;
mod compile;
mod coverage;
mod first_start;
mod launch_lists;
mod layering;
mod models;
mod record;
mod tcgen05_attention;

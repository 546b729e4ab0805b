//! The front end behind a real socket, on the real engine, with an executor that writes what it is told to.

mod agents;
mod dialects;
mod fuzz;
mod lifecycle;
mod limits;
mod refusals;
mod replies;
mod rig;

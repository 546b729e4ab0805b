//! Facts in, kernel plan and reasons out.

//! The scheduler, KV pages, the prefix cache and the step loop.

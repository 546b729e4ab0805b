//! One module for each API. The four that generate only translate: a request into a `Job`, and outputs into a reply.

pub(crate) mod chat;
pub(crate) mod completions;
pub(crate) mod discovery;
mod logprobs;
pub(crate) mod messages;
mod openai;
pub(crate) mod openapi;
pub(crate) mod page;
pub(crate) mod render;
pub(crate) mod responses;
pub(crate) mod status;
pub(crate) mod tokenize;

use crate::job::Job;

impl Job {
    fn new_call_id(&self) -> String {
        self.served.text.tool_format().expect("calls are parsed only in a known format").new_call_id()
    }
}

//! The real front end, scheduler and prefix cache, with another program in the model's place.
//!
//! `scripted_server MODEL_FOLDER CHAT_TEMPLATE NAME...` serves on 127.0.0.1:8000. For each request it prints a line of
//! JSON, with the `prompt`, its number of `tokens` and how many were `cached`, and reads the reply as a JSON string.

use std::collections::{HashMap, VecDeque};
use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use octavo_engine::Engine;
use octavo_protocol::{Capacity, DeviceError, Executor, RowMasks, RowOutput, Step, Token, TokenId, Work};
use octavo_server::{LoadedModel, Server, ServerSettings};
use octavo_text::{TextModel, TextOptions, Tokenizer};
use serde_json::json;
use tokio::net::TcpListener;

type Result<T, E = Box<dyn Error>> = std::result::Result<T, E>;

const CONTEXT_TOKENS: usize = 163_840;

struct Scripted {
    tokenizer: Arc<Tokenizer>,
    end: TokenId,
    /// What each slot has still to write.
    replies: HashMap<usize, VecDeque<TokenId>>,
    results: VecDeque<Vec<RowOutput>>,
    /// The index and slot of each row of the newest step that waits for masks.
    awaited: Vec<(usize, usize)>,
}

impl Scripted {
    fn ask(&self, prompt: &[TokenId], cached: usize) -> Result<VecDeque<TokenId>> {
        let text = self.tokenizer.decode(prompt, false)?;
        println!("{}", json!({"prompt": text, "tokens": prompt.len(), "cached": cached}));
        let reply: String = serde_json::from_str(&std::io::stdin().lines().next().ok_or("the script has ended")??)?;
        Ok(self.tokenizer.encode(&reply, false)?.into())
    }
}

impl Executor for Scripted {
    fn capacity(&self) -> Capacity {
        Capacity {
            dp_ranks: 1,
            pages: 8 * CONTEXT_TOKENS / 64,
            page_tokens: 64,
            host_pages: 0,
            max_num_seqs: 8,
            step_tokens: 8192,
            context_tokens: CONTEXT_TOKENS,
            vocabulary: 1 << 18,
            draft_tokens: 0,
            window: None,
            window_parts: 1,
            pausable_layers: None,
        }
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        let mut outputs = Vec::new();
        for row in &step.rows {
            let admission = step.admitted.iter().find(|admission| admission.slot == row.slot);
            if let (Some(admission), Work::Prefill { start, .. }) = (admission, &row.work) {
                let reply = self.ask(&admission.tokens, *start).map_err(|error| DeviceError(error.to_string()))?;
                self.replies.insert(row.slot, reply);
            }
            let output = outputs.push_mut(RowOutput::default());
            if !matches!(row.work, Work::Prefill { next: Some(_), .. }) {
                let id = self.replies.get_mut(&row.slot).and_then(VecDeque::pop_front).unwrap_or(self.end);
                output.sampled.push(Token { id, logprobs: None });
            }
        }
        self.results.push_back(outputs);
        self.awaited = step.awaited.iter().map(|&index| (index, step.rows[index].slot)).collect();
        Ok(())
    }

    fn supply_masks(&mut self, masks: &[RowMasks]) -> Result<(), DeviceError> {
        let outputs = self.results.back_mut().ok_or_else(|| DeviceError("no step is in flight".into()))?;
        for (&(index, slot), _) in self.awaited.iter().zip(masks).filter(|(_, masks)| masks.is_empty()) {
            let unsampled = outputs[index].sampled.remove(0);
            self.replies.entry(slot).or_default().push_front(unsampled.id);
        }
        Ok(())
    }

    fn collect(&mut self, _: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        self.results.pop_front().ok_or_else(|| DeviceError("no step is in flight".into()))
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, template, names @ ..] = &arguments[..] else {
        return Err("usage: scripted_server MODEL_FOLDER CHAT_TEMPLATE NAME...".into());
    };
    let options = TextOptions { chat_template: Some(std::fs::read_to_string(template)?), ..TextOptions::default() };
    let text = TextModel::load(Path::new(folder), options)?;
    let end = *text.end_tokens.first().ok_or("the model has no end token")?;
    let scripted = Scripted {
        tokenizer: text.tokenizer.clone(),
        end,
        replies: [].into(),
        results: [].into(),
        awaited: Vec::new(),
    };
    let engine = Engine::start::<DeviceError>(Default::default(), || Ok(Box::new(scripted)))?;

    let settings = ServerSettings { model_names: names.into(), ..ServerSettings::default() };
    let server = Server::start(TcpListener::bind("127.0.0.1:8000").await?, settings)?;
    server.serve(LoadedModel::new(text, engine));
    println!("ready");
    std::future::pending().await
}

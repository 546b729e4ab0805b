use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use octavo_engine::Engine;
use octavo_protocol::{
    Admission, Capacity, DeviceError, Executor, Logprobs, RowMasks, RowOutput, Step, Token, TokenId, Work,
};
use octavo_server::{LoadedModel, Server, ServerSettings};
use octavo_text::{TextModel, TextOptions, Tokenizer};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const TEXT: &str = "/v1/completions";
pub(crate) const DEEPSEEK: &str = "deepseek-v3-mini";
pub(crate) const MIXTRAL: &str = "mixtral-mini";
pub(crate) const VOCABULARY: usize = 640;
pub(crate) const CONTEXT: usize = 1 << 20;
const END: TokenId = 1;
const PATIENCE: Duration = Duration::from_secs(60);

/// What the executor does, and what it has seen.
#[derive(Default)]
pub(crate) struct Script {
    /// Every sequence writes these, and then end tokens.
    pub tokens: Vec<TokenId>,
    pub step_time: Duration,
    /// While set, no step finishes.
    pub paused: bool,
    pub device_fails: bool,
    pub not_finite: bool,
    pub admitted: Vec<Admission>,
}

#[derive(Default)]
struct Scripted {
    script: Arc<Mutex<Script>>,
    slots: usize,
    context_tokens: usize,
    generated: HashMap<usize, usize>,
    results: VecDeque<Vec<RowOutput>>,
    /// The index and slot of each row of the newest step that waits for masks.
    awaited: Vec<(usize, usize)>,
}

impl Executor for Scripted {
    fn capacity(&self) -> Capacity {
        let slots = self.slots;
        let context_tokens = self.context_tokens;
        let vocabulary = VOCABULARY;
        Capacity {
            dp_ranks: 1,
            pages: CONTEXT / 8,
            page_tokens: 16,
            host_pages: 0,
            max_num_seqs: slots,
            step_tokens: 64,
            context_tokens,
            vocabulary,
            draft_tokens: 0,
            window: None,
            window_parts: 1,
            pausable_layers: None,
        }
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        let mut script = self.script.lock().unwrap();
        for admission in &step.admitted {
            self.generated.insert(admission.slot, admission.tokens.len() - admission.prompt_len);
            script.admitted.push(admission.clone());
        }
        // The actual token is always second to token 50.
        let score = |id: TokenId, alternatives: usize| {
            let logprob = -1.0 - id as f32 / 1000.0;
            let top = [(50, -0.5), (id, logprob), (51, f32::NEG_INFINITY)].into_iter().take(alternatives).collect();
            Logprobs { logprob, rank: 2, top }
        };
        let outputs = step.rows.iter().map(|row| {
            let mut output = RowOutput { not_finite: script.not_finite, ..RowOutput::default() };
            if let Work::Prefill { tokens, next, score: Some(alternatives), .. } = &row.work {
                output.scores = tokens[1..].iter().chain(next).map(|&id| score(id, *alternatives)).collect();
            }
            if !matches!(row.work, Work::Prefill { next: Some(_), .. }) {
                let generated = self.generated.get_mut(&row.slot).unwrap();
                let id = script.tokens.get(*generated).copied().unwrap_or(END);
                *generated += 1;
                let admission = script.admitted.iter().rfind(|admission| admission.slot == row.slot).unwrap();
                output.sampled.push(Token { id, logprobs: admission.sampling.logprobs.map(|count| score(id, count)) });
            }
            output
        });
        self.results.push_back(outputs.collect());
        self.awaited = step.awaited.iter().map(|&index| (index, step.rows[index].slot)).collect();
        Ok(())
    }

    fn supply_masks(&mut self, masks: &[RowMasks]) -> Result<(), DeviceError> {
        let outputs = self.results.back_mut().unwrap();
        for (&(index, slot), _) in self.awaited.iter().zip(masks).filter(|(_, masks)| masks.is_empty()) {
            outputs[index].sampled.clear();
            *self.generated.get_mut(&slot).unwrap() -= 1;
        }
        Ok(())
    }

    fn collect(&mut self, _: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        eventually("the pause to end", || !self.script.lock().unwrap().paused);
        let Script { step_time, device_fails, .. } = *self.script.lock().unwrap();
        std::thread::sleep(step_time);
        if device_fails {
            Err(DeviceError("the card fell off the bus".into()))
        } else {
            Ok(self.results.pop_front().unwrap())
        }
    }
}

pub(crate) struct Setup {
    pub model: &'static str,
    pub text: TextOptions,
    pub settings: ServerSettings,
    pub slots: usize,
    pub context_tokens: usize,
}

impl Default for Setup {
    fn default() -> Self {
        let settings = ServerSettings { model_names: vec!["mini".into()], ..ServerSettings::default() };
        Self { model: DEEPSEEK, text: TextOptions::default(), settings, slots: 8, context_tokens: CONTEXT }
    }
}

pub(crate) struct Rig {
    pub server: Server,
    pub runtime: Runtime,
    pub engine: Engine,
    pub tokenizer: Arc<Tokenizer>,
    address: SocketAddr,
    script: Arc<Mutex<Script>>,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(|_| {})
    }

    pub(crate) fn with(change: impl FnOnce(&mut Setup)) -> Self {
        let (rig, model) = Self::loading(change);
        rig.serve(model);
        rig
    }

    pub(crate) fn loading(change: impl FnOnce(&mut Setup)) -> (Self, LoadedModel) {
        let mut setup = Setup::default();
        change(&mut setup);
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/models").join(setup.model);
        let text = TextModel::load(&folder, setup.text).unwrap();
        let script = Arc::<Mutex<Script>>::default();
        let executor = Scripted {
            script: script.clone(),
            slots: setup.slots,
            context_tokens: setup.context_tokens,
            ..Scripted::default()
        };
        let engine = Engine::start::<DeviceError>(Default::default(), || Ok(Box::new(executor))).unwrap();

        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        let server = runtime.block_on(async { Server::start(listener, setup.settings) }).unwrap();
        let tokenizer = text.tokenizer.clone();
        (Self { server, runtime, engine: engine.clone(), tokenizer, address, script }, LoadedModel::new(text, engine))
    }

    pub(crate) fn serve(&self, model: LoadedModel) {
        self.runtime.block_on(async { self.server.serve(model) });
    }

    pub(crate) fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap()
    }

    /// Sets what the model writes, and gives its number of tokens.
    pub(crate) fn say(&self, text: &str) -> usize {
        self.script().tokens = self.tokenizer.encode(text, false).unwrap();
        self.script().tokens.len()
    }

    pub(crate) fn last_admitted(&self) -> Admission {
        self.script().admitted.last().cloned().unwrap()
    }

    pub(crate) fn last_prompt(&self) -> String {
        self.tokenizer.decode(&self.last_admitted().tokens, false).unwrap()
    }

    pub(crate) fn send_bytes(&self, bytes: &[u8]) -> Connection {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(bytes).unwrap();
        Connection(BufReader::new(stream))
    }

    /// `line` is a method and a path. HTTP/1.0 keeps replies free of chunk framing; the Python tests speak 1.1.
    pub(crate) fn send_raw(&self, line: &str, headers: &[&str], body: &[u8]) -> Connection {
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        let head = format!("{line} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        self.send_bytes(&[head.as_bytes(), body].concat())
    }

    pub(crate) fn send(&self, path: &str, body: impl ToString) -> Connection {
        self.send_raw(&format!("POST {path}"), &["Content-Type: application/json"], body.to_string().as_bytes())
    }

    pub(crate) fn get(&self, path: &str) -> Reply {
        self.send_raw(&format!("GET {path}"), &[], b"").reply()
    }

    pub(crate) fn post(&self, path: &str, body: impl ToString) -> Reply {
        self.send(path, body).reply()
    }

    /// The one choice of a reply, after checking that a stream joins up to the same.
    #[track_caller]
    pub(crate) fn choice(&self, path: &str, body: Value) -> Value {
        let whole = self.post(path, &body).json();
        let streamed = merge(body, json!({"stream": true, "stream_options": {"include_usage": true}}));
        let mut chunks = self.post(path, streamed).events();
        assert_eq!(chunks.pop(), Some(json!("[DONE]")));
        let usage = chunks.pop().unwrap();
        assert_eq!((&usage["choices"], &usage["usage"]["total_tokens"]), (&json!([]), &whole["usage"]["total_tokens"]));

        let mut joined = Value::Null;
        chunks.iter().for_each(|chunk| join(&mut joined, &chunk["choices"][0]));
        if let Some(delta) = joined.as_object_mut().unwrap().remove("delta") {
            joined["message"] = delta;
        }
        assert_eq!(comparable(&joined), comparable(&whole["choices"][0]));
        merge(whole["choices"][0].clone(), json!({"usage": whole["usage"]}))
    }

    /// The sum of the samples whose line starts like this.
    pub(crate) fn metric(&self, start: &str) -> f64 {
        let text = self.get("/metrics").body;
        let samples = text.lines().filter(|line| line.starts_with(start));
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).reduce(|a, b| a + b).expect(start)
    }

    pub(crate) fn wait_for_load(&self, running: usize, waiting: usize) {
        eventually(&format!("{running} running and {waiting} waiting"), || {
            let stats = self.engine.stats();
            (stats.running, stats.waiting) == (running, waiting)
        });
    }
}

pub(crate) struct Connection(pub BufReader<TcpStream>);

impl Connection {
    pub(crate) fn skip_to(&mut self, start: &str) {
        assert!((&mut self.0).lines().any(|line| line.unwrap().starts_with(start)), "no line starts with {start:?}");
    }

    pub(crate) fn rest(mut self) -> String {
        let mut text = String::new();
        self.0.read_to_string(&mut text).unwrap();
        text
    }

    pub(crate) fn reply(self) -> Reply {
        let text = self.rest();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Reply { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub status: u16,
    head: String,
    pub body: String,
}

impl Reply {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub(crate) fn error(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str::<Value>(&self.body).unwrap()["error"].take()
    }

    #[track_caller]
    pub(crate) fn events(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.body);
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: "));
        data.map(|data| if data == "[DONE]" { json!(data) } else { serde_json::from_str(data).unwrap() }).collect()
    }
}

pub(crate) fn merge(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
    body
}

pub(crate) fn chat(more: Value) -> Value {
    merge(json!({"messages": [{"role": "user", "content": "a"}]}), more)
}

pub(crate) fn text(more: Value) -> Value {
    merge(json!({"prompt": "a"}), more)
}

/// A request that runs for as long as any test.
pub(crate) fn endless(stream: bool) -> Value {
    text(json!({"stream": stream, "ignore_eos": true, "max_tokens": CONTEXT}))
}

pub(crate) fn eventually(what: &str, is_so: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_so() {
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Adds a chunk as clients do: strings and lists grow, and list items with an index go to that place.
fn join(whole: &mut Value, piece: &Value) {
    match (whole, piece) {
        (_, Value::Null) => {}
        (Value::String(whole), Value::String(piece)) => *whole += piece,
        (Value::Object(whole), Value::Object(piece)) => {
            piece.iter().for_each(|(key, piece)| join(whole.entry(key).or_insert(Value::Null), piece));
        }
        (Value::Array(whole), Value::Array(pieces)) => {
            for piece in pieces {
                match piece["index"].as_u64().and_then(|index| whole.get_mut(index as usize)) {
                    Some(whole) => join(whole, piece),
                    None => whole.push(piece.clone()),
                }
            }
        }
        (whole, piece) => *whole = piece.clone(),
    }
}

/// Without what may differ between two replies with the same content.
fn comparable(value: &Value) -> Value {
    match value {
        Value::Object(map) => map
            .iter()
            .filter(|(key, value)| !["id", "index"].contains(&key.as_str()) && !value.is_null() && *value != "")
            .map(|(key, value)| (key.clone(), comparable(value)))
            .collect(),
        Value::Array(items) => items.iter().map(comparable).collect(),
        other => other.clone(),
    }
}

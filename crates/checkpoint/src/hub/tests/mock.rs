//! A small hub on loopback, with faults to order.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::*;

pub(super) const ID: &str = "owner/model";
pub(super) const COMMIT: &str = "0123456789012345678901234567890123456789";
pub(super) const SHARD: &str = "model-1.safetensors";

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Tags {
    /// SHA-256 for the weights, and Git ids for the rest.
    #[default]
    Hub,
    Md5,
    PlainSha1,
    /// The same for every file, and unfit for a path.
    Opaque,
}

/// A status and its header lines.
pub(super) type Rejection = (u16, &'static str);

#[derive(Default)]
pub(super) struct State {
    pub(super) files: HashMap<&'static str, Vec<u8>>,
    pub(super) token: Option<&'static str>,
    /// The commit that `main` has moved on to.
    pub(super) moved_to: Option<String>,
    pub(super) tags: Tags,
    /// The next reply with weights stops after this many bytes.
    pub(super) cut_after: Option<usize>,
    pub(super) ignores_ranges: bool,
    pub(super) corrupts: bool,
    /// The first answer to each distinct request.
    pub(super) rejects_once: Option<Rejection>,
    pub(super) seen: HashSet<(bool, String)>,
    /// The answer to every request whose line holds this text.
    pub(super) rejects: Option<(&'static str, Rejection)>,
    pub(super) rejections: usize,
    /// The file and the first byte of each download.
    pub(super) downloads: Vec<(String, usize)>,
    pub(super) storage_saw_a_token: bool,
}

/// As on the real hub, the weights are behind a redirect to storage at another origin.
pub(super) struct Hub {
    state: Arc<Mutex<State>>,
    pub(super) settings: HubSettings,
    _cache: tempfile::TempDir,
}

pub(super) fn weights() -> Vec<u8> {
    let header = br#"{"a": {"dtype": "U8", "shape": [100000], "data_offsets": [0, 100000]}}"#;
    let values = (0..100_000u32).map(|index| (index % 251) as u8);
    (header.len() as u64).to_le_bytes().into_iter().chain(*header).chain(values).collect()
}

pub(super) fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

impl Hub {
    pub(super) fn start(state: State) -> Self {
        let files = HashMap::from([
            ("config.json", b"{}".to_vec()),
            ("tokenizer.json", b"[]".to_vec()),
            ("additional_chat_templates/tool_use.jinja", b"template".to_vec()),
            ("additional_chat_templates/../../escape", b"never".to_vec()),
            ("pytorch_model.bin", b"never".to_vec()),
            (INDEX, format!(r#"{{"weight_map": {{"a": "{SHARD}"}}}}"#).into_bytes()),
            (SHARD, weights()),
        ]);
        let state = Arc::new(Mutex::new(State { files, ..state }));
        let listen = |storage: Option<String>| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let state = state.clone();
            let url = format!("http://{}", listener.local_addr().unwrap());
            std::thread::spawn(move || {
                listener.incoming().for_each(|client| serve(&client.unwrap(), &state, storage.as_deref()))
            });
            url
        };
        let endpoint = listen(Some(listen(None)));
        let cache = tempfile::tempdir().unwrap();
        let patience = Patience::full(Duration::from_micros(50));
        let settings = HubSettings { cache: cache.path().into(), endpoint, token: None, offline: false, patience };
        Self { state, settings, _cache: cache }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(super) fn cache(&self) -> Cache {
        Cache::new(&self.settings.cache, ID)
    }

    pub(super) fn resolve(&self, id: &str, revision: &str) -> Result<Snapshot, String> {
        Snapshot::on_hub(&self.settings, id, revision, Files::All).map_err(|error| error.to_string())
    }

    pub(super) fn fetch(&self, files: Files) -> Result<PathBuf, String> {
        let snapshot = Snapshot::on_hub(&self.settings, ID, "main", files).map_err(|error| error.to_string())?;
        snapshot.fetch(files).map(Path::to_owned).map_err(|error| error.0)
    }

    /// Fetches everything, and gives the folder.
    pub(super) fn assert_whole(&self) -> PathBuf {
        let folder = self.fetch(Files::All).unwrap();
        for name in ["config.json", "tokenizer.json", INDEX, SHARD] {
            assert!(std::fs::read(folder.join(name)).unwrap() == self.state().files[name], "{name}");
        }
        folder
    }

    pub(super) fn take_downloads(&self) -> Vec<(String, usize)> {
        std::mem::take(&mut self.state().downloads)
    }

    pub(super) fn shard_starts(&self) -> Vec<usize> {
        self.take_downloads().into_iter().filter(|(name, _)| name == SHARD).map(|(_, start)| start).collect()
    }

    /// Under the name that Hugging Face's tools give it.
    pub(super) fn leave_partial(&self, bytes: &[u8]) -> PathBuf {
        let path = self.cache().blob(&sha256(&weights())).with_extension("incomplete");
        cache::create(&path, |path| std::fs::write(path, bytes)).unwrap();
        path
    }
}

/// Answers one request, as the hub if it knows of a `storage` and otherwise as the storage.
fn serve(mut client: &TcpStream, state: &Mutex<State>, storage: Option<&str>) {
    let lines: Vec<String> =
        BufReader::new(client).lines().map(|line| line.unwrap()).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let path = lines[0].split(' ').nth(1).unwrap();
    let is_get = lines[0].starts_with("GET");
    let mut reply = |status: u16, headers: &str, length: usize, body: &[u8]| {
        let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n");
        client.write_all(&[head.as_bytes(), if is_get { body } else { &[] }].concat()).unwrap();
    };
    let mut state = state.lock().unwrap();
    let token = header("authorization: Bearer ");
    state.storage_saw_a_token |= storage.is_none() && token.is_some();
    let is_first = state.seen.insert((storage.is_some(), lines[0].clone()));
    let lasting = state.rejects.filter(|(text, _)| lines[0].contains(text)).map(|(_, rejection)| rejection);
    if let Some((status, headers)) = lasting.or(state.rejects_once.filter(|_| is_first)) {
        state.rejections += 1;
        return reply(status, headers, 0, &[]);
    }
    if path == format!("/api/models/{ID}/revision/main") {
        let siblings: Vec<_> = state.files.keys().map(|name| serde_json::json!({"rfilename": name})).collect();
        let listing =
            serde_json::json!({"sha": state.moved_to.as_deref().unwrap_or(COMMIT), "siblings": siblings}).to_string();
        return reply(200, "", listing.len(), listing.as_bytes());
    }
    let file = path.strip_prefix(&format!("/{ID}/resolve/")).and_then(|rest| rest.split_once('/'));
    let name = file.map_or("", |(_, name)| name);
    let Some(mut bytes) = state.files.get(name).cloned().filter(|_| storage.is_none() || token == state.token) else {
        return reply(401, "", 0, &[]);
    };
    if let Some(storage) = storage.filter(|_| name == SHARD) {
        let linked = match state.tags {
            Tags::Hub => format!("x-linked-etag: \"{}\"\r\nx-linked-size: {}\r\n", sha256(&bytes), bytes.len()),
            _ => String::new(),
        };
        return reply(302, &format!("location: {storage}{path}\r\n{linked}"), 0, &[]);
    }
    let range = header("range: bytes=").filter(|_| !state.ignores_ranges);
    let start = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let tag = match state.tags {
        Tags::Hub => {
            format!("{:x}", sha1::Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), &bytes].concat()))
        }
        Tags::Md5 => format!("{:X}", md5::Md5::digest(&bytes)),
        Tags::PlainSha1 => format!("{:x}", sha1::Sha1::digest(&bytes)),
        Tags::Opaque => "../5f3e-2".into(),
    };
    let mut end = bytes.len();
    if is_get {
        state.downloads.push((name.into(), start));
    }
    if is_get && name == SHARD {
        end = state.cut_after.take().unwrap_or(end);
        bytes[end - 1] ^= u8::from(state.corrupts);
    }
    reply(
        if start > 0 { 206 } else { 200 },
        &format!("etag: W/\"{tag}\"\r\n"),
        bytes.len() - start,
        &bytes[start..end],
    );
}

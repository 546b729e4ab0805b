//! The downloader against a small hub on loopback.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};

use super::*;

const ID: &str = "owner/model";
const COMMIT: &str = "0123456789012345678901234567890123456789";
const SHARD: &str = "model-1.safetensors";

#[derive(Default)]
struct State {
    files: HashMap<&'static str, Vec<u8>>,
    token: Option<&'static str>,
    /// The commit that `main` has moved on to. Files are served only for [`COMMIT`].
    moved_to: Option<String>,
    /// The next reply with weights stops after this many bytes.
    cut_after: Option<usize>,
    ignores_ranges: bool,
    corrupts: bool,
    /// The file and the first byte of each download.
    downloads: Vec<(String, usize)>,
    storage_saw_a_token: bool,
}

/// As on the real hub, the weights are behind a redirect to storage at another origin.
struct Hub {
    state: Arc<Mutex<State>>,
    settings: HubSettings,
    _cache: tempfile::TempDir,
}

fn weights() -> Vec<u8> {
    (0..100_000u32).map(|index| (index % 251) as u8).collect()
}

fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

impl Hub {
    fn start(state: State) -> Self {
        let files = HashMap::from([
            ("config.json", b"{}".to_vec()),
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
        let settings = HubSettings { cache: cache.path().into(), endpoint, token: None, offline: false };
        Self { state, settings, _cache: cache }
    }

    fn resolve(&self, id: &str, revision: &str) -> std::result::Result<Snapshot, String> {
        Snapshot::on_hub(&self.settings, id, revision).map_err(|error| error.to_string())
    }

    fn fetch(&self, files: Files) -> std::result::Result<PathBuf, String> {
        self.resolve(ID, "main")?.fetch(files).map(Path::to_owned).map_err(|error| error.0)
    }

    fn assert_whole(&self) {
        assert!(std::fs::read(self.fetch(Files::All).unwrap().join(SHARD)).unwrap() == weights());
    }

    fn take_downloads(&self) -> Vec<(String, usize)> {
        std::mem::take(&mut self.state.lock().unwrap().downloads)
    }

    fn shard_starts(&self) -> Vec<usize> {
        self.take_downloads().into_iter().filter(|(name, _)| name == SHARD).map(|(_, start)| start).collect()
    }

    fn leave_partial(&self, bytes: &[u8]) {
        let path = Cache::new(&self.settings.cache, ID).incomplete_blob(&sha256(&weights()));
        cache::create(&path, |path| std::fs::write(path, bytes)).unwrap();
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
        write!(client, "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n")
            .unwrap();
        client.write_all(if is_get { body } else { &[] }).unwrap();
    };
    let mut state = state.lock().unwrap();
    let token = header("authorization: Bearer ");
    state.storage_saw_a_token |= storage.is_none() && token.is_some();
    if path == format!("/api/models/{ID}/revision/main") {
        let siblings: Vec<_> = state.files.keys().map(|name| serde_json::json!({"rfilename": name})).collect();
        let listing =
            serde_json::json!({"sha": state.moved_to.as_deref().unwrap_or(COMMIT), "siblings": siblings}).to_string();
        return reply(200, "", listing.len(), listing.as_bytes());
    }
    let name = path.strip_prefix(&format!("/{ID}/resolve/{COMMIT}/")).unwrap_or_default();
    let Some(mut bytes) = state.files.get(name).cloned().filter(|_| storage.is_none() || token == state.token) else {
        return reply(401, "", 0, &[]);
    };
    if let Some(storage) = storage.filter(|_| name == SHARD) {
        let (hash, size) = (sha256(&bytes), bytes.len());
        return reply(
            302,
            &format!("location: {storage}{path}\r\nx-linked-etag: \"{hash}\"\r\nx-linked-size: {size}\r\n"),
            0,
            &[],
        );
    }
    let range = header("range: bytes=").filter(|_| !state.ignores_ranges);
    let start = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let etag = format!("etag: W/\"{}\"\r\n", &sha256(&bytes)[..40]);
    let mut end = bytes.len();
    if is_get {
        state.downloads.push((name.into(), start));
    }
    if name == SHARD {
        end = state.cut_after.take().unwrap_or(end);
        bytes[end - 1] ^= u8::from(state.corrupts);
    }
    reply(if start > 0 { 206 } else { 200 }, &etag, bytes.len() - start, &bytes[start..end]);
}

#[test]
fn only_what_is_asked_for_is_fetched_and_only_once() {
    let hub = Hub::start(State::default());
    let snapshot = hub.fetch(Files::Config).unwrap();
    assert_eq!(snapshot, hub.settings.cache.join("models--owner--model/snapshots").join(COMMIT));
    assert_eq!(hub.take_downloads(), [("config.json".into(), 0)]);
    hub.assert_whole();
    assert_eq!(hub.take_downloads().len(), 3);
    hub.assert_whole();
    assert_eq!(hub.take_downloads(), []);
    assert_eq!(snapshot.join(SHARD).read_link().unwrap(), Path::new("../../blobs").join(sha256(&weights())));
    assert_eq!(std::fs::read(snapshot.join("additional_chat_templates/tool_use.jinja")).unwrap(), b"template");
}

#[test]
fn a_download_resumes_after_an_earlier_run_and_after_a_broken_connection() {
    let hub = Hub::start(State { cut_after: Some(30_000), ..State::default() });
    hub.leave_partial(&weights()[..1000]);
    hub.assert_whole();
    assert_eq!(hub.shard_starts(), [1000, 30_000]);
}

#[test]
fn a_server_without_ranges_sends_the_file_again() {
    let hub = Hub::start(State { ignores_ranges: true, ..State::default() });
    hub.leave_partial(&weights()[..1000]);
    hub.assert_whole();
}

#[test]
fn wrong_bytes_never_enter_the_cache() {
    let hub = Hub::start(State { corrupts: true, ..State::default() });
    let error = hub.fetch(Files::All).unwrap_err();
    assert!(error.contains(SHARD) && error.contains("SHA-256"), "{error}");
    hub.state.lock().unwrap().corrupts = false;
    hub.assert_whole();
    assert_eq!(hub.shard_starts(), [0, 0]);
}

#[test]
fn two_servers_starting_at_once_share_one_download() {
    let hub = Hub::start(State::default());
    std::thread::scope(|scope| (0..2).for_each(|_| drop(scope.spawn(|| hub.assert_whole()))));
    assert_eq!(hub.shard_starts(), [0]);
}

#[test]
fn a_gated_model_needs_the_token_which_stays_with_the_hub() {
    let mut hub = Hub::start(State { token: Some("secret"), ..State::default() });
    assert!(hub.fetch(Files::All).unwrap_err().contains("set HF_TOKEN"));
    hub.settings.token = Some("secret".into());
    hub.assert_whole();
    assert!(!hub.state.lock().unwrap().storage_saw_a_token);
}

#[test]
fn the_cache_serves_offline_and_when_the_hub_does_not() {
    let mut hub = Hub::start(State::default());
    hub.settings.offline = true;
    assert!(hub.fetch(Files::All).unwrap_err().contains("HF_HUB_OFFLINE"));
    hub.settings.offline = false;
    hub.assert_whole();
    hub.settings.endpoint += "/nothing-here";
    for offline in [true, false] {
        hub.settings.offline = offline;
        hub.assert_whole();
    }
}

#[test]
fn a_cached_commit_stays_current_until_the_next_one_is_whole() {
    let hub = Hub::start(State::default());
    let cache = Cache::new(&hub.settings.cache, ID);
    let older = "f".repeat(40);
    cache::create(&cache.snapshot(&older).join("config.json"), |path| std::fs::write(path, "{}")).unwrap();
    cache.record("main", &older).unwrap();
    hub.fetch(Files::Text).unwrap();
    assert_eq!(cache.find("main"), Some(cache.snapshot(&older)));
    hub.assert_whole();
    assert_eq!(cache.find("main"), Some(cache.snapshot(COMMIT)));
}

#[test]
fn a_snapshot_keeps_its_commit_when_the_branch_moves() {
    let hub = Hub::start(State::default());
    let snapshot = hub.resolve(ID, "main").unwrap();
    let folder = snapshot.fetch(Files::Config).unwrap();
    hub.state.lock().unwrap().moved_to = Some("f".repeat(40));
    assert!(hub.resolve(ID, "main").unwrap().folder != folder);
    assert_eq!(snapshot.fetch(Files::All).unwrap(), folder);
    assert!(std::fs::read(folder.join(SHARD)).unwrap() == weights());
}

#[test]
fn a_lock_whose_holder_downloads_nothing_is_given_up_on() {
    let root = tempfile::tempdir().unwrap();
    let cache = Cache::new(root.path(), ID);
    let patience = std::time::Duration::from_millis(100);
    let held = cache.lock(COMMIT, patience).unwrap();
    let error = cache.lock(COMMIT, patience).unwrap_err().0;
    assert!(error.contains(".lock: another process holds this lock") && error.contains("for 100ms"), "{error}");
    drop(held);
    cache.lock(COMMIT, patience).unwrap();
}

#[test]
fn overrides_outrank_the_variables() {
    let overrides = HubOverrides { cache: Some("/flag".into()), token: Some("flag".into()) };
    let settings = HubSettings::new(&overrides, |_| Some("variable".into()));
    assert_eq!(settings.cache, Path::new("/flag"));
    assert_eq!(settings.token.as_deref(), Some("flag"));
}

#[test]
fn wrong_names_and_an_unwritable_cache_are_explained() {
    let mut hub = Hub::start(State::default());
    let error = |id, revision| hub.resolve(id, revision).err().unwrap();
    assert!(error("owner/other", "main").contains("check the name"));
    assert!(error(ID, "../main").contains("not a branch"));
    for path in ["./model", "/models/one", "a/b/c", "../model", "two words", ""] {
        assert!(error(path, "main").contains("neither a folder nor"));
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    hub.settings.cache = file.path().into();
    assert!(hub.fetch(Files::All).unwrap_err().contains("set HF_HOME"));
}

#[test]
fn variables_rank_as_in_hugging_faces_tools() {
    let settings = |set: &[(&str, &str)]| {
        HubSettings::new(&HubOverrides::default(), |name| {
            set.iter().find(|(own, _)| *own == name).map(|(_, value)| value.to_string())
        })
    };
    let home = tempfile::tempdir().unwrap();
    let home = home.path().to_str().unwrap();
    let all = [("HOME", home), ("XDG_CACHE_HOME", "~/xdg"), ("HF_HOME", home), ("HF_HUB_CACHE", "~/own")];
    for (count, expected) in (1..).zip([".cache/huggingface/hub", "xdg/huggingface/hub", "hub", "own"]) {
        assert_eq!(settings(&all[..count]).cache, Path::new(home).join(expected));
    }
    std::fs::write(Path::new(home).join("token"), "saved\r\n").unwrap();
    assert_eq!(settings(&[("HF_HOME", home)]).token.as_deref(), Some("saved"));
    let given = settings(&[("HF_HOME", home), ("HF_TOKEN", "given"), ("HF_HUB_OFFLINE", "True")]);
    assert_eq!((given.token.as_deref(), given.offline), (Some("given"), true));
}

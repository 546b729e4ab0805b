//! What handlers share: the [`App`] from the start, and the [`Served`] model once it has loaded.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use axum::http::StatusCode;
use octavo_engine::Engine;
use octavo_protocol::Capacity;
use octavo_text::TextModel;
use octavo_transfer::Connector;
use tokio::sync::watch;

use crate::error::ApiError;
use crate::grammar::Launcher;
use crate::metrics::{HttpMetrics, ModelMetrics};
use crate::request::{PrepareBudget, TokenCache};
use crate::{KvPublisher, LoadedModel, ServerSettings};

pub(crate) struct App {
    pub settings: Arc<ServerSettings>,
    pub served: OnceLock<Arc<Served>>,
    pub draining: watch::Sender<bool>,
    pub metrics: HttpMetrics,
    pub budget: Arc<PrepareBudget>,
}

impl App {
    pub(crate) fn new(settings: ServerSettings) -> Self {
        Self {
            budget: Arc::new(PrepareBudget::new(&settings.limits)),
            settings: Arc::new(settings),
            served: OnceLock::new(),
            draining: watch::Sender::new(false),
            metrics: HttpMetrics::default(),
        }
    }

    /// Fails if the engine has died. Never waits for the engine.
    pub(crate) fn alive(&self) -> Result<(), ApiError> {
        match self.served.get().and_then(|served| served.engine.failure()) {
            Some(error) => Err(ApiError::unavailable(format!("the engine has died: {error}"))),
            None => Ok(()),
        }
    }

    pub(crate) fn ready(&self) -> Result<&Arc<Served>, ApiError> {
        self.alive()?;
        if *self.draining.borrow() {
            return Err(ApiError::shutting_down());
        }
        self.served.get().ok_or_else(|| ApiError::unavailable("the model is still loading"))
    }
}

pub(crate) struct Served {
    pub settings: Arc<ServerSettings>,
    pub text: TextModel,
    pub token_cache: TokenCache,
    pub engine: Engine,
    pub capacity: Capacity,
    pub metrics: ModelMetrics,
    pub created: u64,
    /// Held from a look at the queue until the request is in it.
    pub admission: Mutex<()>,
    pub seeds: Mutex<fastrand::Rng>,
    pub budget: Arc<PrepareBudget>,
    pub launcher: Launcher,
    pub kv_publishers: Vec<KvPublisher>,
    pub connector: Connector,
    draining: watch::Receiver<bool>,
}

impl Served {
    pub(crate) fn new(app: &App, model: LoadedModel) -> Self {
        let settings = app.settings.clone();
        let LoadedModel { text, engine, plan, kv_publishers, connector } = model;
        let capacity = engine.capacity();
        // It keeps about the histories that the prefix cache can.
        let kv_tokens =
            if engine.settings().prefix_caching { capacity.total_pages() * capacity.page_tokens } else { 0 };
        Self {
            token_cache: TokenCache::new(2 * kv_tokens),
            metrics: ModelMetrics::new(&capacity, plan),
            created: unix_time(),
            admission: Mutex::default(),
            seeds: Mutex::new(settings.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed)),
            budget: app.budget.clone(),
            launcher: Launcher::new(settings.grammar_processes),
            draining: app.draining.subscribe(),
            settings,
            text,
            engine,
            capacity,
            kv_publishers,
            connector,
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.settings.model_names[0]
    }

    pub(crate) fn check_name(&self, model: &str) -> Result<(), ApiError> {
        let names = &self.settings.model_names;
        if names.iter().any(|name| name == model) {
            return Ok(());
        }
        let problem = format!("the model `{model}` does not exist; this server has `{}`", names.join("`, `"));
        Err(ApiError::invalid("model", problem).with_status(StatusCode::NOT_FOUND))
    }

    /// Gives up on `work` when a drain begins.
    pub(crate) async fn until_drain<T>(&self, work: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
        let mut draining = self.draining.clone();
        tokio::select! {
            biased;
            result = work => result,
            _ = draining.wait_for(|&draining| draining) => Err(ApiError::shutting_down()),
        }
    }

    /// An empty queue takes a request of any size, so that trying again can always succeed. Requests that wait
    /// for a prefill server's KV count as queued.
    pub(crate) fn check_queue(&self, requests: usize, tokens: usize) -> Result<(), ApiError> {
        let stats = self.engine.stats();
        let waiting = stats.waiting + self.connector.consumer.as_ref().map_or(0, |consumer| consumer.waiting());
        let limits = &self.settings.limits;
        let flag = match () {
            () if waiting == 0 => return Ok(()),
            () if waiting + requests > limits.queued_requests => "--max-num-queued-reqs",
            () if stats.waiting_tokens + tokens > limits.queued_tokens => "--max-num-queued-tokens",
            () => return Ok(()),
        };
        Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, format!("the queue is full ({flag}); try again soon")))
    }
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

/// Runs work that computes on a thread of its own, so that streams and probes keep going.
pub(crate) async fn compute<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?
}

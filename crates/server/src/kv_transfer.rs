//! `kv_transfer_params`, by which a router has one server prefill a request and another decode it.

use std::sync::Arc;

use octavo_engine::{HashedPrompt, PinnedPages};
use octavo_transfer::{Claim, Connector, Producer, Ticket};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::{ApiError, Result};
use crate::job::Job;
use crate::request::{Body, Context};

const FIELD: &str = "kv_transfer_params";

#[derive(Deserialize, ToSchema)]
pub(crate) struct KvTransferFields {
    /// Needs `--kv-transfer-config`.
    kv_transfer_params: Option<KvTransferParams>,
}

/// A prefill server's reply has one, which a router passes on unchanged.
#[derive(Default, Deserialize, Serialize, ToSchema)]
pub(crate) struct KvTransferParams {
    /// Asks a prefill server to lease the prompt's KV.
    do_remote_decode: Option<bool>,
    /// Asks a decode server to read the lease that the other fields name.
    do_remote_prefill: Option<bool>,
    remote_host: Option<String>,
    remote_port: Option<u16>,
    remote_request_id: Option<String>,
    signature: Option<String>,
}

impl KvTransferParams {
    /// Even with no lease there is an object, since without one vllm-router would pass on the client's own.
    fn of(ticket: Option<Ticket>) -> Self {
        let params =
            Self { do_remote_decode: Some(false), do_remote_prefill: Some(ticket.is_some()), ..Self::default() };
        let Some(Ticket { host, port, lease, signature }) = ticket else { return params };
        Self {
            remote_host: Some(host),
            remote_port: Some(port),
            remote_request_id: Some(lease),
            signature: Some(signature),
            ..params
        }
    }

    fn into_ticket(self) -> Ticket {
        Ticket {
            host: self.remote_host.unwrap_or_default(),
            port: self.remote_port.unwrap_or_default(),
            lease: self.remote_request_id.unwrap_or_default(),
            signature: self.signature.unwrap_or_default(),
        }
    }
}

/// A request's part in a transfer. The default has none.
#[derive(Default)]
pub(crate) struct Handover {
    producer: Option<Arc<Producer>>,
    claim: Option<Claim>,
    prompts: Vec<HashedPrompt>,
}

impl Handover {
    /// Call it before anything else can refuse the request, since dropping it releases the prefill server's pages.
    pub(crate) fn take(context: &Context, body: &mut Body) -> Result<Self> {
        let params = body.take::<KvTransferFields>()?.kv_transfer_params.unwrap_or_default();
        let Connector { producer, consumer } = &context.served.connector;
        let lacks_role = |key, role| {
            let problem = format!("needs a server whose --kv-transfer-config has the kv_role {role} or kv_both");
            ApiError::invalid(format_args!("{FIELD}.{key}"), problem)
        };
        let mut handover = Self::default();
        let leases = params.do_remote_decode == Some(true);
        if params.do_remote_prefill == Some(true) {
            let consumer = consumer.as_ref().ok_or_else(|| lacks_role("do_remote_prefill", "kv_consumer"))?;
            handover.claim = consumer.accept(params.into_ticket());
        }
        if leases {
            handover.producer = Some(producer.clone().ok_or_else(|| lacks_role("do_remote_decode", "kv_producer"))?);
            if body.json_of("stream") == Some("true") {
                return Err(ApiError::invalid("stream", format!("must be false with {FIELD}.do_remote_decode")));
            }
            // Routers add it for a token that they throw away, and it cannot be combined with a grammar.
            if body.json_of("min_tokens") == Some("1") {
                body.discard("min_tokens");
            }
        }
        Ok(handover)
    }

    pub(crate) fn pulls(&self) -> bool {
        self.claim.is_some()
    }

    /// It computes, so it belongs with the rest of a request's preparation.
    pub(crate) fn hash_prompts(&mut self, job: &Job) {
        if self.producer.is_some() || self.claim.is_some() {
            self.prompts = job.hashed_prompts();
        }
    }

    /// The host pages of as many of the prompts as have come.
    pub(crate) async fn pull(&mut self) -> Vec<PinnedPages> {
        match self.claim.take() {
            Some(claim) => claim.pull(&self.prompts).await,
            None => Vec::new(),
        }
    }

    /// Once the job has run, leases its pages and gives its reply the ticket.
    pub(crate) async fn lease(&self, job: &Job) {
        if let Some(producer) = &self.producer {
            let ticket = producer.lease(&self.prompts).await;
            job.kv_transfer_params.get_or_init(|| KvTransferParams::of(ticket));
        }
    }
}

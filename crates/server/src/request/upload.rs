//! Reads a request's body, within its limits and the budget.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::http::{HeaderMap, StatusCode, header};
use futures_util::StreamExt;

use super::budget::{PrepareBudget, Share};
use crate::Limits;
use crate::error::{ApiError, Result};

/// How long a body of known size waits for room before it is refused.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Upload {
    pub(super) bytes: Vec<u8>,
    pub(super) room: Arc<Share>,
}

impl Upload {
    pub(super) async fn read(headers: &HeaderMap, body: Body, limits: &Limits, budget: &PrepareBudget) -> Result<Self> {
        let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        let mut pieces = body.into_data_stream();
        let mut upload = Self { bytes: Vec::new(), room: Arc::default() };
        if let Err(refusal) = upload.make_room(declared, limits, budget).await {
            // A client that asked first has sent nothing yet.
            if !headers.contains_key(header::EXPECT) {
                discard(&mut pieces, limits).await;
            }
            return Err(refusal);
        }
        while let Some(piece) = next_piece(&mut pieces, limits).await? {
            let size = upload.bytes.len() + piece.len();
            if size > upload.bytes.capacity() {
                let room = size.max((2 * upload.bytes.len()).min(limits.body_bytes));
                if let Err(refusal) = upload.make_room(room, limits, budget).await {
                    drop(upload);
                    discard(&mut pieces, limits).await;
                    return Err(refusal);
                }
            }
            upload.bytes.extend_from_slice(&piece);
        }
        Ok(upload)
    }

    async fn make_room(&mut self, size: usize, limits: &Limits, budget: &PrepareBudget) -> Result<()> {
        if size > limits.body_bytes {
            let message = format!("the body is larger than {} bytes (--max-body-bytes)", limits.body_bytes);
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        // A growing body would otherwise wait for the room that it holds itself.
        self.room = Arc::default();
        self.room = budget.for_body(size, PATIENCE).await?.into();
        self.bytes.reserve_exact(size - self.bytes.len());
        Ok(())
    }
}

async fn next_piece(pieces: &mut BodyDataStream, limits: &Limits) -> Result<Option<Bytes>> {
    let stalled = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body stopped coming (--idle-timeout)");
    let piece = tokio::time::timeout(limits.idle_timeout, pieces.next()).await.map_err(stalled)?;
    piece.transpose().map_err(|error| ApiError::bad_request(format!("cannot read the body: {error}")))
}

/// Reads on, up to the limit, since a client that is still sending may never see a refusal.
async fn discard(pieces: &mut BodyDataStream, limits: &Limits) {
    let mut discarded = 0;
    while discarded <= limits.body_bytes
        && let Ok(Some(piece)) = next_piece(pieces, limits).await
    {
        discarded += piece.len();
    }
}

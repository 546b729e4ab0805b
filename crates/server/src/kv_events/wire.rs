//! A batch of events in vLLM's MessagePack form: `[time, events, dp_rank]`.

use std::time::{SystemTime, UNIX_EPOCH};

use octavo_engine::{KvEvent, PageName, Tier};
use octavo_protocol::TokenId;
use serde::Serialize;

/// Routers take `GPU` to mean the memory that the model runs from, so the CPU says it too.
fn medium(tier: Tier) -> &'static str {
    match tier {
        Tier::Device => "GPU",
        Tier::Host => "CPU",
    }
}

pub(super) struct Batch {
    pub number: u64,
    pub events: u64,
    pub payload: Vec<u8>,
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum Event<'a> {
    BlockStored {
        block_hashes: &'a [PageName],
        parent_block_hash: Option<PageName>,
        token_ids: &'a [TokenId],
        block_size: usize,
        lora_id: (),
        medium: &'a str,
        lora_name: (),
    },
    BlockRemoved {
        block_hashes: &'a [PageName],
        medium: &'a str,
    },
    AllBlocksCleared,
}

impl Batch {
    pub(super) fn new(number: u64, events: &[KvEvent], rank: usize) -> Self {
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let events: Vec<_> = events.iter().map(Event::from).collect();
        let payload = rmp_serde::to_vec_named(&(time, &events, rank)).expect("a vector takes any write");
        Self { number, events: events.len() as u64, payload }
    }
}

impl<'a> From<&'a KvEvent> for Event<'a> {
    fn from(event: &'a KvEvent) -> Self {
        match event {
            KvEvent::Stored { tier, pages, parent, tokens } => Self::BlockStored {
                block_hashes: pages,
                parent_block_hash: *parent,
                token_ids: tokens,
                block_size: tokens.len() / pages.len(),
                lora_id: (),
                medium: medium(*tier),
                lora_name: (),
            },
            KvEvent::Removed { tier, pages } => Self::BlockRemoved { block_hashes: pages, medium: medium(*tier) },
            KvEvent::Cleared => Self::AllBlocksCleared,
        }
    }
}

//! A publisher of KV events for each data-parallel rank. They start before the download, so a port in use is found at once.

use anyhow::Result;
use futures_util::future::try_join_all;
use octavo_server::KvPublisher;

use super::setup::Setup;

pub(super) fn check(setup: &Setup) -> Result<()> {
    Ok(setup.kv_events.iter().try_for_each(|settings| settings.check(setup.layout().mesh.dp))?)
}

pub(super) async fn start(setup: &Setup) -> Result<Vec<KvPublisher>> {
    let Some(settings) = &setup.kv_events else { return Ok(Vec::new()) };
    Ok(try_join_all((0..setup.layout().mesh.dp).map(|rank| KvPublisher::start(settings, rank))).await?)
}

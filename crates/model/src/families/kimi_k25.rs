//! The text model of Kimi-K2.5 and later, which is DeepSeek-V3's. Its vision tower is left unread.

use octavo_checkpoint::Config;

use super::deepseek_v3;
use crate::Result;
use crate::builder::{Builder, BuiltRank};

pub(super) const ARCHITECTURE: &str = "KimiK25ForConditionalGeneration";

pub(super) fn build(config: &Config, mut net: Builder<'_>) -> Result<BuiltRank> {
    net.skip("vision_tower".into());
    net.skip("mm_projector".into());
    deepseek_v3::build(config, net.within("language_model."))
}

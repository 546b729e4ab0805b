//! Finds each attention's operands.

use octavo_ops as ops;
use octavo_resolver::AttentionShape;

use super::Pass;
use crate::driver::Ptr;
use crate::lower::LoweredModel;
use crate::ops::attention::context_parallel::ContextParallel;
use crate::ops::attention::{AttentionConfig, CompressedLayer, GqaOperands, IndexerOperands, MlaOperands};

impl Pass<'_, '_> {
    pub(super) fn gqa(&mut self, op: &ops::Gqa) {
        let [queries, keys, values, output] = [op.queries, op.keys, op.values, op.output].map(|c| self.model.rows(c));
        let cache = self.model.kv_caches[op.cache.0];
        let vector = |id| self.model.weights.vector(id);
        let qk_norm = op.qk_norm.map_or([Ptr::NULL; 2], |norm| [norm.query_weight, norm.key_weight].map(vector));
        let sinks = op.sinks.map_or(Ptr::NULL, vector);
        let operands = GqaOperands { queries, keys, values, output, cache, qk_norm, sinks };
        let in_window = self.model.kv_spec.borrows(op.cache).then(|| self.batch.in_window());
        self.attention(AttentionShape::gqa(op)).gqa(self.queue, in_window.as_ref().unwrap_or(self.batch), op, operands);
        self.pdl_waits = 2;
    }

    pub(super) fn mla(&mut self, op: &ops::Mla) {
        let LoweredModel { weights, kv_caches, up_projections, .. } = self.model;
        let [queries, latent, output] = [op.queries, op.latent, op.output].map(|columns| self.model.rows(columns));
        let latent_norm = weights.vector(op.latent_norm);
        let up_projection = up_projections[&op.cache];
        let cache = kv_caches[op.cache.0];
        let indexer = op.indexer().map(|indexer| IndexerOperands {
            queries: self.model.rows(indexer.queries),
            key: self.model.rows(indexer.key),
            head_weights: self.model.rows(indexer.head_weights),
            key_norm: weights.vector(indexer.key_norm),
            key_bias: weights.vector(indexer.key_bias),
            interleaved: indexer.interleaved,
            cache: kv_caches[indexer.cache.0].start,
        });
        let selected = self.selected;
        let operands = MlaOperands { queries, latent, output, latent_norm, up_projection, cache, indexer, selected };
        let attention = self.attention(AttentionShape::mla(op));
        if self.only_stores_kv {
            return attention.mla_store_kv(self.queue, self.own_part.as_ref().unwrap_or(self.batch), op, operands);
        }
        if let Some((own_part, group)) = self.own_part.as_ref().zip(self.model.tp_group()) {
            return ContextParallel { config: attention, group, batch: self.batch, own_part }
                .mla(self.queue, op, operands);
        }
        attention.mla(self.queue, self.batch, op, operands);
        // With more rows its blocks fill the SMs, and the projection starts late.
        if self.batch.tokens <= 2 {
            self.pdl_waits = 3;
        }
    }

    pub(super) fn compressed_mqa(&mut self, op: &ops::CompressedMqa) {
        let model = self.model;
        let layer = CompressedLayer {
            op,
            rows: &|columns| model.rows(columns),
            vector: &|id| model.weights.vector(id),
            layout: model.packed_pages.as_ref().expect("compressed attention's pages are packed"),
            pages: model.kv_caches[op.cache.0].start,
            selected: self.selected,
        };
        if self.only_stores_kv {
            return layer.store_kv(self.queue, self.batch);
        }
        let config = self.attention(AttentionShape::CompressedMqa { heads: op.heads() });
        layer.attend(self.queue, config, self.batch);
    }

    fn attention(&self, shape: AttentionShape) -> AttentionConfig {
        let decode_rows = if shape.gathers() { self.batch.tokens } else { self.batch.decodes };
        AttentionConfig::of(&self.model.plan, shape, decode_rows, self.batch.longest_run)
    }
}

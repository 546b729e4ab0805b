//! MoE routing: from router logits through top-k to the tiles of tokens that each expert runs.

use octavo_ops::{Routing, Scoring};

use crate::driver::{Kernel, Launch, Ptr};
use crate::ops::queue::Queue;
use crate::ops::tensor::Logits;

const MAX_THREADS: usize = 1024;
/// More tokens take one SM longer to route than a second launch takes.
const ONE_BLOCK_TOKENS: usize = 16;

/// Each token's experts: its routed ones, best first, and then the shared ones. A token and one of them make a *pair*,
/// numbered `token * experts_per_token + k`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Routes {
    pub(crate) tokens: usize,
    pub(crate) experts_per_token: usize,
    /// `int [tokens, experts_per_token]`: an index into this rank's experts, or -1 for another rank's expert or for a
    /// padding row.
    pub(crate) experts: Ptr,
    /// `float [tokens, experts_per_token]`.
    pub(crate) weights: Ptr,
}

/// Pairs sorted by expert, each expert's padded to whole tiles. Tile `i` is the sorted rows from `i * tile_tokens`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertTiles {
    pub(crate) tile_tokens: usize,
    /// An expert's pairs are shared evenly among its tiles, in multiples of this.
    pub(crate) fill_step: usize,
    /// The most tiles that any routing of this many tokens can need.
    /// Even, since a block may take a tile from each half of the list.
    pub(crate) max_tiles: usize,
    /// `int`: the tiles in use, which are the first.
    pub(crate) tile_count: Ptr,
    /// `int2 [max_tiles]`: a tile's expert, and how many of its rows hold a pair; (0, 0) past the last one.
    pub(crate) tiles: Ptr,
    /// `int [max_tiles * tile_tokens]`: each sorted row's pair, or -1, in the tiles that are in use.
    pub(crate) pairs: Ptr,
    /// `int [tokens, experts_per_token]`: each pair's sorted row, or -1.
    pub(crate) places: Ptr,
}

/// The constants and the argument of `moe/topk.cuh`.
#[derive(Clone, Debug)]
pub(crate) struct Router {
    pub(crate) routing: Routing,
    pub(crate) local_experts: std::ops::Range<usize>,
    pub(crate) shared: usize,
    pub(crate) logits: Logits,
    /// `float [experts]`, or null.
    pub(crate) bias: Ptr,
    /// The batch's positions, which mark padding rows.
    pub(crate) positions: Ptr,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct RouterParams {
    logits: Ptr,
    bias: Ptr,
    positions: Ptr,
    logit_stride: i32,
    first_local_expert: i32,
    scale: f32,
    unused: i32,
}

impl Router {
    pub(crate) fn experts_per_token(&self) -> usize {
        self.routing.top_k + self.shared
    }

    pub(crate) fn specialise(&self, kernel: Kernel) -> Kernel {
        let (groups, kept_groups, normalise) = match self.routing.scoring {
            Scoring::Softmax | Scoring::SqrtSoftplus { .. } => (1, 1, true),
            Scoring::GroupedSigmoid { groups, kept_groups, normalise, .. } => (groups, kept_groups, normalise),
        };
        kernel
            .with("EXPERTS", self.routing.experts)
            .with("TOP_K", self.routing.top_k)
            .with("LOCAL_EXPERTS", self.local_experts.len())
            .with("SHARED", self.shared)
            .flag("SIGMOID", matches!(self.routing.scoring, Scoring::GroupedSigmoid { .. }))
            .flag("SOFTPLUS", matches!(self.routing.scoring, Scoring::SqrtSoftplus { .. }))
            .with("GROUPS", groups)
            .with("KEPT_GROUPS", kept_groups)
            .flag("NORMALISE", normalise)
    }

    pub(crate) fn argument(&self) -> RouterParams {
        let scale = match self.routing.scoring {
            Scoring::Softmax => 1.0,
            Scoring::GroupedSigmoid { scale, .. } | Scoring::SqrtSoftplus { scale } => scale,
        };
        RouterParams {
            logits: self.logits.start,
            bias: self.bias,
            positions: self.positions,
            logit_stride: self.logits.stride as i32,
            first_local_expert: self.local_experts.start as i32,
            scale,
            unused: 0,
        }
    }

    /// Leaves only the logits of the experts that `table`, `float [vocabulary, top_k]`, lists for each token.
    pub(crate) fn hash(&self, queue: &mut Queue, tokens: usize, token_ids: Ptr, table: Ptr) {
        let kernel =
            Kernel::new("moe/hash_logits.cu").with("EXPERTS", self.routing.experts).with("TOP_K", self.routing.top_k);
        let launch = kernel.launch([tokens, 1, 1], 128).ptr(token_ids).ptr(table);
        queue.push(launch.ptr(self.logits.start).int(self.logits.stride));
    }

    /// Selects each token's experts, and sorts the pairs by this rank's experts.
    pub(crate) fn sort(&self, queue: &mut Queue, tokens: usize, tile_tokens: usize) -> (Routes, ExpertTiles) {
        self.sort_evenly(queue, tokens, tile_tokens, tile_tokens)
    }

    /// Likewise, but an expert's tiles are filled evenly, in multiples of `fill_step`.
    pub(crate) fn sort_evenly(
        &self,
        queue: &mut Queue,
        tokens: usize,
        tile_tokens: usize,
        fill_step: usize,
    ) -> (Routes, ExpertTiles) {
        let experts_per_token = self.experts_per_token();
        let matrices = self.local_experts.len() + self.shared;
        let pairs = tokens * experts_per_token;
        let routes = Routes {
            tokens,
            experts_per_token,
            experts: queue.scratch::<i32>(pairs),
            weights: queue.scratch::<f32>(pairs),
        };
        let sorted = ExpertTiles::reserve(queue, routes, matrices, tile_tokens, fill_step);
        let sorting = |kernel: Kernel, blocks, threads| {
            kernel.with("MATRICES", matrices).with("THREADS", threads).launch([blocks, 1, 1], threads)
        };
        let routing =
            |launch: Launch| launch.value(self.argument()).ptr(routes.experts).ptr(routes.weights).int(tokens);
        if tokens <= ONE_BLOCK_TOKENS {
            let threads = (32 * tokens.next_power_of_two().max(8)).max(matrices.next_multiple_of(32));
            let launch = sorting(self.specialise(Kernel::new("moe/route_and_sort.cu")), 1, threads);
            queue.push(routing(launch).value(sorted.argument()));
        } else {
            let kernel = self.specialise(Kernel::new("moe/route.cu"));
            queue.push(routing(kernel.launch([tokens.div_ceil(4), 1, 1], 4 * 32)));
            let launch =
                sorting(Kernel::new("moe/sort_by_expert.cu"), pairs.div_ceil(4096).min(queue.card.sms), MAX_THREADS);
            queue.push(launch.value(sorted.argument()).ptr(routes.experts).int(pairs));
        }
        (routes, sorted)
    }
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct ExpertTilesParams {
    tile_count: Ptr,
    tiles: Ptr,
    pairs: Ptr,
    places: Ptr,
    tile_tokens: i32,
    max_tiles: i32,
    fill_step: i32,
    unused: i32,
}

impl ExpertTiles {
    fn reserve(queue: &mut Queue, routes: Routes, matrices: usize, tile_tokens: usize, fill_step: usize) -> Self {
        let pairs = routes.tokens * routes.experts_per_token;
        let with_padding = (pairs + matrices.min(pairs) * (tile_tokens - 1)) / tile_tokens;
        let max_tiles = with_padding.min(matrices * routes.tokens.div_ceil(tile_tokens)).next_multiple_of(2);
        Self {
            tile_tokens,
            fill_step,
            max_tiles,
            tile_count: queue.scratch::<i32>(1),
            tiles: queue.scratch::<[i32; 2]>(max_tiles),
            pairs: queue.scratch::<i32>(max_tiles * tile_tokens),
            places: queue.scratch::<i32>(pairs),
        }
    }

    fn argument(&self) -> ExpertTilesParams {
        let Self { tile_count, tiles, pairs, places, tile_tokens, fill_step, max_tiles } = *self;
        ExpertTilesParams {
            tile_count,
            tiles,
            pairs,
            places,
            tile_tokens: tile_tokens as i32,
            max_tiles: max_tiles as i32,
            fill_step: fill_step as i32,
            unused: 0,
        }
    }
}

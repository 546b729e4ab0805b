//! From router logits to the tiles of tokens that each expert runs.

pub(crate) mod checks;

use octavo_ops::{Routing, Scoring};

use crate::launch::Kernel;
use crate::queue::Queue;
use crate::tensor::{Logits, Ptr};

/// Each token's experts: its routed ones, best first, and then the shared ones. A token and a slot make a *pair*,
/// numbered `token * slots + slot`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Routes {
    pub(crate) tokens: usize,
    pub(crate) slots: usize,
    /// `int [tokens, slots]`: a group of this rank's matrices, or -1 for another rank's expert or a padding row.
    pub(crate) experts: Ptr,
    /// `float [tokens, slots]`.
    pub(crate) weights: Ptr,
}

/// Pairs sorted by expert, each expert's padded to whole tiles. Tile `i` is the sorted rows from `i * tile_tokens`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Groups {
    pub(crate) tile_tokens: usize,
    /// The most tiles that any routing of this many tokens can need.
    pub(crate) max_tiles: usize,
    /// `int`: the tiles in use, which are the first.
    pub(crate) tile_count: Ptr,
    /// `int2 [max_tiles]`: a tile's expert, and how many of its rows hold a pair; (0, 0) past the last one.
    pub(crate) tiles: Ptr,
    /// `int [max_tiles * tile_tokens]`: each sorted row's pair, or -1, in the tiles that are in use.
    pub(crate) pairs: Ptr,
    /// `int [tokens, slots]`: each pair's sorted row, or -1.
    pub(crate) places: Ptr,
}

/// The constants and the argument of `moe/choose.cuh`.
#[derive(Clone, Debug)]
pub(crate) struct Router {
    pub(crate) routing: Routing,
    pub(crate) held: std::ops::Range<usize>,
    pub(crate) shared: usize,
    pub(crate) logits: Logits,
    /// `float [experts]`, or null.
    pub(crate) bias: Ptr,
    /// The batch's, which mark padding rows.
    pub(crate) positions: Ptr,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct RouterArgument {
    logits: Ptr,
    bias: Ptr,
    positions: Ptr,
    logit_stride: i32,
    first_held: i32,
    scale: f32,
    unused: i32,
}

impl Router {
    pub(crate) fn slots(&self) -> usize {
        self.routing.top_k + self.shared
    }

    pub(crate) fn specialise(&self, kernel: Kernel) -> Kernel {
        let (groups, kept_groups, normalise) = match self.routing.scoring {
            Scoring::Softmax => (1, 1, true),
            Scoring::GroupedSigmoid { groups, kept_groups, normalise, .. } => (groups, kept_groups, normalise),
        };
        kernel
            .with("EXPERTS", self.routing.experts)
            .with("TOP_K", self.routing.top_k)
            .with("HELD", self.held.len())
            .with("SHARED", self.shared)
            .flag("SIGMOID", self.routing.scoring != Scoring::Softmax)
            .with("GROUPS", groups)
            .with("KEPT_GROUPS", kept_groups)
            .flag("NORMALISE", normalise)
    }

    pub(crate) fn argument(&self) -> RouterArgument {
        let scale = match self.routing.scoring {
            Scoring::Softmax => 1.0,
            Scoring::GroupedSigmoid { scale, .. } => scale,
        };
        let (logit_stride, first_held) = (self.logits.stride as i32, self.held.start as i32);
        let (logits, bias, positions) = (self.logits.start, self.bias, self.positions);
        RouterArgument { logits, bias, positions, logit_stride, first_held, scale, unused: 0 }
    }

    /// Room for the routes, which a kernel has yet to fill.
    pub(crate) fn reserve(&self, queue: &mut Queue, tokens: usize) -> Routes {
        let slots = self.slots();
        let (experts, weights) = (queue.scratch::<i32>(tokens * slots), queue.scratch::<f32>(tokens * slots));
        Routes { tokens, slots, experts, weights }
    }

    pub(crate) fn route(&self, queue: &mut Queue, tokens: usize) -> Routes {
        const TOKENS_A_BLOCK: usize = 4;
        let routes = self.reserve(queue, tokens);
        let kernel = self.specialise(Kernel::new("moe/route.cu"));
        let launch = kernel.launch([tokens.div_ceil(TOKENS_A_BLOCK), 1, 1], 32 * TOKENS_A_BLOCK);
        queue.push(launch.value(self.argument()).ptr(routes.experts).ptr(routes.weights).int(tokens));
        routes
    }
}

/// Sorts the pairs among a rank's `experts` groups, shared ones included.
pub(crate) fn group(queue: &mut Queue, routes: Routes, experts: usize, tile_tokens: usize) -> Groups {
    let pairs = routes.tokens * routes.slots;
    let with_padding = (pairs + experts.min(pairs) * (tile_tokens - 1)) / tile_tokens;
    let max_tiles = with_padding.min(experts * routes.tokens.div_ceil(tile_tokens));
    let groups = Groups {
        tile_tokens,
        max_tiles,
        tile_count: queue.scratch::<i32>(1),
        tiles: queue.scratch::<[i32; 2]>(max_tiles),
        pairs: queue.scratch::<i32>(max_tiles * tile_tokens),
        places: queue.scratch::<i32>(pairs),
    };
    let blocks = pairs.div_ceil(4096).min(queue.card.sms);
    let launch = Kernel::new("moe/group.cu").with("EXPERTS", experts).launch([blocks, 1, 1], 1024);
    let launch = launch.ptr(routes.experts).int(pairs).int(tile_tokens).int(max_tiles);
    queue.push(launch.ptr(groups.tile_count).ptr(groups.tiles).ptr(groups.pairs).ptr(groups.places));
    groups
}

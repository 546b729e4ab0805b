//! Tiles for `kernels/gemm/latency/mainloop.cuh`.
//!
//! For experts, a tile of one token means that each pair of a token and an expert runs by itself, unsorted.

use octavo_ops::{Matrix, SCALE_BLOCK};

use super::persistent;
use crate::{Backend, Card, GemmConfig, GemmProblem, PersistentLayout, Tile};

/// A K block is this much of a weight row. A warp copies one K block of 16 rows at a time.
const BLOCK_K_BYTES: usize = 128;
const STAGE_BYTES: usize = 16 * BLOCK_K_BYTES;
pub(super) const MAX_WARP_K_BLOCKS: usize = 32;
const MAX_SPLIT: usize = 16;
pub(super) const MAX_ROWS: usize = 256;
const MAX_TOKENS: usize = 32;
/// A four-bit K block has twice the columns, and so its activations take twice the registers.
const MAX_FOUR_BIT_TOKENS: usize = 16;
/// The group scales that come with a stage of four-bit weights.
const STAGE_SCALE_BYTES: usize = 16 * 16;
const STATIC_SHARED_BYTES: usize = 1 << 10;
/// Up to this much of a matrix for each SM is loaded whole before the input arrives.
const RESIDENT_BYTES: usize = 120 << 10;
/// The largest ring of FP8 weights that pays for the room that it takes from the kernels around it.
const FP8_RING_BYTES: usize = 144 << 10;
/// Up to this many tokens, a kernel shares the SMs with those around it.
const OVERLAPPED_TOKENS: usize = 8;
/// How many of the best guess's neighbours are candidates.
const LEADING_NEIGHBOURS: usize = 3;

impl Tile {
    /// The K blocks of a row. A four-bit row's last may be partial.
    pub fn latency_k_blocks(matrix: &Matrix) -> usize {
        matrix.format.value_bytes(matrix.cols).div_ceil(BLOCK_K_BYTES)
    }

    /// How a `latency` block's rows are dealt out: tiles of 16 to a warp, and warps along the rows.
    pub fn latency_warps(&self) -> (usize, usize) {
        let tiles = self.rows / 16;
        let row_tiles = 1 << tiles.trailing_zeros().min(if self.tokens > 8 { 2 } else { 1 });
        (row_tiles, tiles / row_tiles)
    }

    /// The `latency` tiles that are one move away, first those that most often win. The kernel may not accept them all.
    pub fn latency_neighbours(self, matrix: &Matrix) -> impl Iterator<Item = Self> + use<> {
        let Self { rows, split_k, cluster, stages, .. } = self;
        let moved = [
            Self { split_k: split_k.div_ceil(2), stages: 2 * stages, ..self },
            Self { stages: stages + stages.div_ceil(3), ..self },
            Self { split_k: 2 * split_k, stages: stages.div_ceil(2), ..self },
            Self { cluster: 2 * cluster, ..self },
            Self { stages: stages - stages.div_ceil(3), ..self },
            Self { rows: 2 * rows, stages: stages.div_ceil(2), ..self },
            Self { rows: 2 * rows, split_k: split_k.div_ceil(2), ..self },
            Self { rows: rows / 2, stages: 2 * stages, ..self },
            Self { split_k: split_k.div_ceil(2), ..self },
            Self { cluster: cluster / 2, ..self },
        ];
        // No warp should be idle, and no stage of its ring.
        let k_blocks = Self::latency_k_blocks(matrix);
        let busy = moved.into_iter().filter(move |it| (1..=k_blocks).contains(&(it.split_k * it.cluster)));
        let fitted = move |it: Self| Self { stages: it.stages.min(k_blocks.div_ceil(it.split_k * it.cluster)), ..it };
        busy.map(fitted).filter(move |it| *it != self)
    }

    /// The shared memory of a `latency` block that sums over `experts_per_token` experts.
    pub fn latency_shared_bytes(&self, matrix: &Matrix, experts_per_token: usize) -> usize {
        let inbox = if self.cluster > 1 { self.tokens * self.rows * size_of::<f32>() } else { 0 };
        let rings = experts_per_token * self.split_k * self.stages;
        let barriers = (2 + rings * self.latency_warps().1) * size_of::<u64>();
        let stages = rings * self.rows / 16;
        let bytes = stages * STAGE_BYTES + inbox + barriers;
        if matrix.format.is_four_bit() { bytes.next_multiple_of(16) + stages * STAGE_SCALE_BYTES } else { bytes }
    }
}

pub(crate) fn refusal(_card: &Card, problem: &GemmProblem) -> Option<String> {
    problem.matrices().iter().find_map(|matrix| {
        let multiple = if matrix.format.is_fp8() { SCALE_BLOCK } else { SCALE_BLOCK / 2 };
        if matrix.cols % multiple != 0 {
            return Some(format!("it needs a multiple of {multiple} columns, not {}", matrix.cols));
        }
        (Tile::latency_k_blocks(matrix) > MAX_WARP_K_BLOCKS * MAX_SPLIT)
            .then(|| format!("{} columns are too many for it", matrix.cols))
    })
}

pub(crate) fn candidates(card: &Card, problem: &GemmProblem, tokens: usize) -> Vec<GemmConfig> {
    let dense = |matrix: Matrix| {
        let tile_tokens = tokens.next_power_of_two().min(max_tokens(&matrix));
        let copies = tokens.div_ceil(tile_tokens);
        let clusters = card.has_clusters();
        let search = TileSearch { card, matrix, tokens: tile_tokens, copies, experts_per_token: 1, clusters };
        search.dense_tiles()
    };
    match *problem {
        GemmProblem::Linear(matrix) | GemmProblem::Logits(matrix) => {
            dense(matrix).iter().map(|&tile| choice(tile, tile)).collect()
        }
        GemmProblem::Mlp { gate_up, down, .. } => vary_each(&dense(gate_up), &dense(down)),
        GemmProblem::Experts { gate_up, down, routed, top_k, shared, .. } => {
            let search = |matrix, tokens, copies, experts_per_token| TileSearch {
                card,
                matrix,
                tokens,
                copies,
                experts_per_token,
                clusters: false,
            };
            let experts_per_token = top_k + shared;
            let pairs = tokens * (top_k + shared);
            // Small rings leave room for the down GEMM's blocks to start early.
            let by_pair = search(gate_up, 1, pairs, 1);
            let gate_up_tiles = by_pair.ranked(by_pair.balanced_tiles(18, [72 << 10, 144 << 10]), by_pair.tiles());
            let mut by_token = vary_each(&gate_up_tiles, &search(down, 1, tokens, experts_per_token).summing_tiles());
            by_token.retain(|&choice| accepts(card, problem, choice));
            let most_tokens = max_tokens(&gate_up).min(max_tokens(&down));
            // Room for an expert that gets twice its share, so that few are read twice.
            let tile_tokens = (2 * tokens * top_k / routed).next_power_of_two().clamp(8, most_tokens);
            let tile_tokens = tile_tokens.min(tokens.next_power_of_two()).max(2);
            let sorted = |matrix| {
                let search = search(matrix, tile_tokens, pairs.min(gate_up.experts), 1);
                if tokens * top_k >= 2 * most_tokens * routed { search.crowded_tiles() } else { search.tiles() }
            };
            let persistent = [gate_up, down].map(|matrix| persistent::tiles(card, &matrix, tile_tokens));
            let by_expert = with_persistent([gate_up, down].map(sorted), persistent);
            match tokens * top_k {
                _ if tokens == 1 && !by_token.is_empty() => by_token,
                chosen if 8 * chosen <= routed => [by_token, by_expert].concat(),
                chosen if chosen <= routed => [by_expert, by_token].concat(),
                _ => by_expert,
            }
        }
    }
}

/// Whether the kernels can run a choice, be it a candidate or not.
pub(crate) fn accepts(card: &Card, problem: &GemmProblem, GemmConfig { tile, down_tile, .. }: GemmConfig) -> bool {
    let sound = |matrix: Matrix, tile, experts_per_token| is_sound(card, &matrix, tile, experts_per_token);
    match *problem {
        GemmProblem::Linear(matrix) | GemmProblem::Logits(matrix) => sound(matrix, tile, 1),
        GemmProblem::Mlp { gate_up, down, .. } => sound(gate_up, tile, 1) && sound(down, down_tile, 1),
        GemmProblem::Experts { gate_up, down, top_k, shared, .. } => {
            let experts_per_token = if tile.tokens == 1 { top_k + shared } else { 1 };
            let may_cluster = tile.cluster == 1 && (down_tile.cluster == 1 || tile.tokens == 1);
            let are_paired = tile.tokens == down_tile.tokens && may_cluster;
            let runs = |matrix, tile: Tile, experts_per_token| {
                sound(matrix, tile, experts_per_token)
                    || is_well_formed(card, &matrix, tile) && PersistentLayout::of(card, &matrix, tile).is_some()
            };
            are_paired && runs(gate_up, tile, 1) && runs(down, down_tile, experts_per_token)
        }
    }
}

fn is_well_formed(card: &Card, matrix: &Matrix, Tile { tokens, rows, split_k, cluster, stages }: Tile) -> bool {
    let is_size = |value: usize, least, most| value.is_power_of_two() && (least..=most).contains(&value);
    is_size(tokens, 1, max_tokens(matrix))
        && (rows % 16 == 0 && (16..=MAX_ROWS).contains(&rows))
        && is_size(cluster, 1, if card.has_clusters() { 8 } else { 1 })
        && (1..=32).contains(&split_k)
        && (1..=MAX_WARP_K_BLOCKS).contains(&stages)
}

/// Whether the mainloop can run the tile, in a block that sums over `experts_per_token` experts.
fn is_sound(card: &Card, matrix: &Matrix, tile: Tile, experts_per_token: usize) -> bool {
    is_well_formed(card, matrix, tile)
        && Tile::latency_k_blocks(matrix) <= MAX_WARP_K_BLOCKS * tile.split_k * tile.cluster
        && experts_per_token * tile.split_k * tile.latency_warps().1 <= 32
        && tile.latency_shared_bytes(matrix, experts_per_token) + STATIC_SHARED_BYTES <= card.shared_bytes
}

fn choice(tile: Tile, down_tile: Tile) -> GemmConfig {
    GemmConfig { backend: Backend::Latency, tile, down_tile }
}

/// Each GEMM's alternative tiles, paired with the other's best guess.
fn vary_each(gate_up: &[Tile], down: &[Tile]) -> Vec<GemmConfig> {
    let (Some(&first), Some(&first_down)) = (gate_up.first(), down.first()) else { return Vec::new() };
    let others = down[1..].iter().map(|&down_tile| choice(first, down_tile));
    gate_up.iter().map(|&tile| choice(tile, first_down)).chain(others).collect()
}

/// The choices for sorted pairs, from each GEMM's plain and persistent tiles. The best of each kind lead.
fn with_persistent(plain: [Vec<Tile>; 2], persistent: [Vec<Tile>; 2]) -> Vec<GemmConfig> {
    let [gate_up, down] = [0, 1].map(|gemm| joined(persistent[gemm].clone(), plain[gemm].first().copied()));
    let kinds = [vary_each(&plain[0], &plain[1]), vary_each(&gate_up, &down)];
    let leading = kinds.iter().filter_map(|kind| kind.first().copied());
    joined(Vec::new(), leading.chain(kinds.concat()))
}

/// The items, and then those of `others` that are new.
fn joined<T: PartialEq>(mut items: Vec<T>, others: impl IntoIterator<Item = T>) -> Vec<T> {
    for item in others {
        if !items.contains(&item) {
            items.push(item);
        }
    }
    items
}

fn max_tokens(matrix: &Matrix) -> usize {
    if matrix.format.is_four_bit() { MAX_FOUR_BIT_TOKENS } else { MAX_TOKENS }
}

struct TileSearch<'a> {
    card: &'a Card,
    matrix: Matrix,
    /// The tokens in a tile.
    tokens: usize,
    /// About how many blocks take the same rows, for other experts or other tokens.
    copies: usize,
    /// The experts that one block sums.
    experts_per_token: usize,
    clusters: bool,
}

impl TileSearch<'_> {
    /// Tiles that give each SM one block. Under PDL, smaller blocks pile up on the first SMs to come free.
    fn balanced_tiles(&self, warps: usize, rings: [usize; 2]) -> Vec<Tile> {
        let rows = 16 * self.blocks(16).div_ceil(self.card.sms);
        if !self.card.has_clusters() || self.tokens > OVERLAPPED_TOKENS || self.cluster(16) > 1 {
            return Vec::new();
        }
        let wishes = [warps, 12].map(|warps| rings.map(|ring| (rows, warps, ring)));
        Self { clusters: false, ..*self }.distinct(wishes.as_flattened())
    }

    /// Piling up costs most where blocks are few, and still have weights to read when their input comes.
    fn dense_tiles(&self) -> Vec<Tile> {
        let crowds_out = self.matrix.format.is_fp8() && self.bytes() > FP8_RING_BYTES * self.card.sms;
        let balanced =
            self.balanced_tiles(16, if crowds_out { [112 << 10, 200 << 10] } else { [200 << 10, 112 << 10] });
        let piling_costs = !self.is_resident() && self.blocks(64) <= self.card.sms;
        let idles_sms = |tile: &Tile| self.is_fitted_in_steps() && 10 * self.blocks(tile.rows) < 7 * self.card.sms;
        if piling_costs && !crowds_out && !balanced.first().is_some_and(idles_sms) {
            self.ranked(balanced, self.tiles())
        } else {
            self.ranked(self.tiles(), balanced)
        }
    }

    /// Two kinds of tile as one list. Which wins inside a step depends on the kernels around it, so the leading few
    /// differ in every way: the best of each kind, then the best guess's neighbours, then the kinds by turns.
    fn ranked(&self, likelier: Vec<Tile>, others: Vec<Tile>) -> Vec<Tile> {
        let Some(&guess) = likelier.first().or(others.first()).filter(|_| self.is_fitted_in_steps()) else {
            return joined(likelier, others);
        };
        let is_promising = |tile: &Tile| {
            let may_cluster = tile.cluster == guess.cluster || self.clusters && self.is_resident();
            let has_registers = tile.split_k <= guess.split_k || tile.split_k * tile.latency_warps().1 <= 16;
            may_cluster && has_registers && is_sound(self.card, &self.matrix, *tile, 1)
        };
        let neighbours = guess.latency_neighbours(&self.matrix).filter(is_promising).take(LEADING_NEIGHBOURS);
        let turns = (0..likelier.len().max(others.len())).flat_map(|turn| [likelier.get(turn), others.get(turn)]);
        joined(vec![guess], others.first().copied().into_iter().chain(neighbours).chain(turns.flatten().copied()))
    }

    /// Whether the rules that were fitted to whole steps apply. Four-bit weights are bound by their widening.
    fn is_fitted_in_steps(&self) -> bool {
        self.tokens <= OVERLAPPED_TOKENS && !self.matrix.format.is_four_bit()
    }

    /// For a block that sums a token's experts. Narrow ones with one stage find room beside the GEMM before them.
    fn summing_tiles(&self) -> Vec<Tile> {
        let narrow = self.distinct(&[1, 2].map(|split| (16, split * self.experts_per_token, 0)));
        let clustered = narrow.iter().map(|&tile| Tile { cluster: 2, ..tile });
        let clustered = Vec::from_iter(clustered.filter(|tile| 2 * tile.split_k <= self.k_blocks()));
        let is_short = self.card.has_clusters() && self.k_blocks() <= 2;
        let smallest = narrow.first().filter(|_| is_short).map(|&tile| Tile { stages: 1, ..tile });
        joined(Vec::from_iter(smallest), [self.tiles(), narrow, clustered].concat())
    }

    fn bytes(&self) -> usize {
        self.copies * self.experts_per_token * self.matrix.rows * self.matrix.row_bytes()
    }

    fn is_resident(&self) -> bool {
        self.bytes() <= RESIDENT_BYTES * self.card.sms
    }

    /// The best guess, then its neighbours.
    fn tiles(&self) -> Vec<Tile> {
        let rows = self.guess_rows();
        let per_sm = (self.blocks(rows) * self.cluster(rows)).div_ceil(self.card.sms);
        // Blocks that start early pile up on the first free SMs. If there are few, they must be too large for that.
        let is_by_pair = self.is_fitted_in_steps() && self.tokens == 1 && self.copies > 1;
        let is_large = per_sm <= 2 || self.k_blocks() >= 48 && !is_by_pair;
        let warps = if is_large && self.experts_per_token == 1 { 16 } else { 16 / per_sm };
        // Once its input comes, a resident matrix has only arithmetic left, which more warps end sooner.
        let is_waiting = self.is_fitted_in_steps() && self.matrix.experts == 1 && self.is_resident();
        let is_long = self.k_blocks() >= if is_waiting { 16 } else { 32 };
        let warps = warps.max(if is_long { 8 } else { 4 }).max(self.experts_per_token);
        let ring = if self.is_resident() { RESIDENT_BYTES } else { (RESIDENT_BYTES / per_sm).max(40 << 10) };
        let neighbours = [
            (rows, warps, ring),
            (2 * rows, warps, ring),
            (rows / 2, warps, ring),
            (rows, 2 * warps, ring),
            (rows, warps / 2, ring),
            (rows, warps, ring / 2),
            (rows, warps, 2 * ring),
            (2 * rows, warps, 2 * ring),
            (rows, warps / 2, ring / 2),
        ];
        self.distinct(&neighbours)
    }

    /// Where an expert has several tiles of tokens, its weights come from L2 and what counts is to keep the SMs busy.
    /// Small blocks share one, and those whose rows are short leave their sums unsplit.
    fn crowded_tiles(&self) -> Vec<Tile> {
        let warps = if self.k_blocks() <= 4 { 2 } else { 4 };
        let ring = warps * (16 << 10);
        self.distinct(&[(128, warps, ring), (128, warps, ring / 2), (256, 2 * warps, 2 * ring), (64, 8, ring)])
    }

    /// The distinct tiles that come of the wishes, each of which is rows, warps and bytes of ring.
    fn distinct(&self, wishes: &[(usize, usize, usize)]) -> Vec<Tile> {
        joined(Vec::new(), wishes.iter().filter_map(|&(rows, warps, ring)| self.tile(rows, warps, ring)))
    }

    /// Wider tiles read the activations less often; narrower ones fill the card.
    fn guess_rows(&self) -> usize {
        let (widest, blocks_per_sm) = match self.tokens {
            _ if self.experts_per_token > 1 => (32, 1),
            _ if self.k_blocks() <= 4 => (128, 2),
            0..=2 => (32, 4),
            3..=8 => (32, 1),
            _ => (64, if self.clusters { 0 } else { 1 }),
        };
        let fills = |rows: &usize| *rows <= widest && 10 * self.blocks(*rows) >= 9 * blocks_per_sm * self.card.sms;
        [128, 64, 32].into_iter().find(fills).unwrap_or(16)
    }

    fn k_blocks(&self) -> usize {
        Tile::latency_k_blocks(&self.matrix)
    }

    fn blocks(&self, rows: usize) -> usize {
        self.matrix.rows.div_ceil(rows) * self.copies
    }

    fn cluster(&self, rows: usize) -> usize {
        let useful = |size: &usize| {
            self.clusters && self.k_blocks() >= 4 * size && 10 * self.blocks(rows) * size / 2 < 7 * self.card.sms
        };
        [8, 4, 2].into_iter().find(useful).unwrap_or(1)
    }

    /// A tile of `rows` with about that many warps and bytes of ring, if the kernel can run one.
    fn tile(&self, rows: usize, warps: usize, ring_bytes: usize) -> Option<Tile> {
        if !(16..=MAX_ROWS).contains(&rows) {
            return None;
        }
        let mut tile = Tile { tokens: self.tokens, rows, split_k: 1, cluster: self.cluster(rows), stages: 1 };
        let (row_tiles, row_warps) = tile.latency_warps();
        // Registers run out sooner with more tokens.
        let most_warps = if self.tokens > 8 {
            8
        } else if self.tokens > 1 || row_tiles > 1 || self.matrix.format.is_four_bit() {
            16
        } else {
            24
        };
        let block_k_blocks = self.k_blocks().div_ceil(tile.cluster);
        let widest =
            (warps.min(most_warps) / row_warps / self.experts_per_token).clamp(1, block_k_blocks.min(MAX_SPLIT));
        tile.split_k = block_k_blocks.div_ceil(block_k_blocks.div_ceil(widest).min(MAX_WARP_K_BLOCKS));
        let warp_k_blocks = block_k_blocks.div_ceil(tile.split_k);
        tile.stages = (ring_bytes / (self.experts_per_token * tile.split_k * rows / 16 * STAGE_BYTES))
            .clamp(warp_k_blocks.min(2), warp_k_blocks);
        while tile.stages > 1
            && tile.latency_shared_bytes(&self.matrix, self.experts_per_token) + STATIC_SHARED_BYTES
                > self.card.shared_bytes
        {
            tile.stages -= 1;
        }
        is_sound(self.card, &self.matrix, tile, self.experts_per_token).then_some(tile)
    }
}

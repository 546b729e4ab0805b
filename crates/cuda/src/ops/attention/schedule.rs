//! Divides a prefill's attention among the SMs. The host knows the chunks' lengths, so it lists the work;
//! `kernels/attention/prefill.cuh` explains query tiles and jobs.
//!
//! A short chunk after a long context has too few jobs for the card. Its tiles are then *split*: each part takes some of
//! the keys and leaves its state in spare rows of `carried`, from which `prefill_merge.cu` combines them in order.
//!
//! Long prompts are bound by the card's power, so it pays to move fewer bytes. On Hopper, jobs of like length therefore
//! run as *pairs*: the two blocks of a cluster each load half of the keys, for both.

use std::cmp::Reverse;
use std::ops::Range;

use octavo_ops::Gqa;
use serde::{Deserialize, Serialize};

use super::job_lists::{JobLists, Sections};
use super::params::{NOT_CARRIED, QueryTile, SplitTile};
use super::{QK_ROPE_HEAD_DIM, V_HEAD_DIM};
use crate::ops::batch::{Chunk, PAGE_TOKENS};

const JOB_ROWS: usize = 128;
/// The keys of one turn of a job's main loop, which is also the unit of cost.
pub(super) const TILE_KEYS: usize = 2 * PAGE_TOKENS;
/// Starting and ending a job.
const JOB_COST: usize = 1;
/// Writing a part's state, and merging it.
const PART_COST: usize = 3;
/// The jobs of split tiles that `carried` has room for, for each SM.
const SPARE_WAVES: usize = 6;
/// A pair's jobs both take as long as the longer. Pairing may add this many percent to a launch's cost.
const MOST_PAIRING_PERCENT: usize = 1;

#[derive(Clone, Copy, Debug)]
pub(super) struct PrefillShape {
    pub(super) kv_heads: usize,
    pub(super) group: usize,
    pub(super) head_dim: usize,
    pub(super) rotary_dim: usize,
    pub(super) window: Option<usize>,
    pub(super) has_sinks: bool,
    pub(super) is_mla: bool,
}

impl PrefillShape {
    pub(super) fn gqa(op: &Gqa) -> Self {
        let &Gqa { heads, kv_heads, head_dim, rotary_dim, window, sinks, .. } = op;
        Self {
            kv_heads,
            group: heads / kv_heads,
            head_dim,
            rotary_dim,
            window,
            has_sinks: sinks.is_some(),
            is_mla: false,
        }
    }

    pub(super) const fn mla(heads: usize) -> Self {
        let (head_dim, rotary_dim) = (V_HEAD_DIM, QK_ROPE_HEAD_DIM);
        Self { kv_heads: heads, group: 1, head_dim, rotary_dim, window: None, has_sinks: false, is_mla: true }
    }

    /// The first page of which the token at this position sees any key.
    fn first_page_seen(self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE_TOKENS)
    }

    pub(super) fn tile_tokens(self) -> usize {
        JOB_ROWS / self.group
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) sms: usize,
    /// The KV that L2 holds for the jobs that run together.
    pub(super) section_bytes: usize,
    pub(super) min_key_parts: usize,
    pub(super) pairing: Pairing,
}

/// When a launch's jobs run as pairs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Pairing {
    Never,
    WhereItPays,
    /// For the checks, whose prompts are short. No tile is then split.
    Always,
}

/// The most parts that a launch's split tiles may have together.
fn spare_parts(shape: PrefillShape, sms: usize) -> usize {
    (SPARE_WAVES * sms).div_ceil(shape.kv_heads).max(4)
}

/// The rows at the front of `carried` that hold parts.
pub(super) fn spare_rows(shape: PrefillShape, sms: usize) -> usize {
    spare_parts(shape, sms) * shape.tile_tokens()
}

/// A prefill chunk and some pages of its context, which includes its own tokens.
#[derive(Clone, Debug)]
pub(super) struct ContextPages {
    chunk: Chunk,
    pages: Range<usize>,
}

impl ContextPages {
    /// The pages' indices in the block tables.
    pub(super) fn entries(&self, table_stride: usize) -> Range<u32> {
        let table = self.chunk.slot * table_stride;
        (table + self.pages.start) as u32..(table + self.pages.end) as u32
    }

    /// The chunk's tokens in tiles, less the tiles that see none of these pages. A tile's pages count from the first here.
    fn query_tiles(&self, shape: PrefillShape, spare_rows: usize) -> impl Iterator<Item = QueryTile> {
        let chunk = self.chunk;
        let tile_tokens = shape.tile_tokens();
        let end_key = self.pages.end * PAGE_TOKENS;
        (0..chunk.tokens).step_by(tile_tokens).filter_map(move |first| {
            let tokens = tile_tokens.min(chunk.tokens - first);
            let end = chunk.start + first + tokens;
            let first_seen = shape.first_page_seen(chunk.start + first);
            let skipped_pages = first_seen.saturating_sub(self.pages.start);
            let first_key = (self.pages.start + skipped_pages) * PAGE_TOKENS;
            let carried_if =
                |is_carried| if is_carried { (spare_rows + chunk.first_row + first) as i32 } else { NOT_CARRIED };
            (first_key < end.min(end_key)).then(|| QueryTile {
                first_row: (chunk.first_row + first) as u32,
                tokens: tokens as u32,
                first_position: (chunk.start + first) as i32 - first_key as i32,
                keys: (end.min(end_key) - first_key) as u32,
                first_entry: skipped_pages as u32,
                first_expanded: skipped_pages as u32,
                resumes_at: carried_if(first_seen < self.pages.start),
                leaves_at: carried_if(end > end_key),
            })
        })
    }
}

/// The chunks' contexts, end to end, in groups of at most `max_pages`.
pub(super) fn context_chunks(chunks: &[Chunk], shape: PrefillShape, max_pages: usize) -> Vec<Vec<ContextPages>> {
    let mut context_chunks = Vec::<Vec<ContextPages>>::new();
    let mut room = 0;
    for &chunk in chunks {
        let pages = (chunk.start + chunk.tokens).div_ceil(PAGE_TOKENS);
        let mut first = shape.first_page_seen(chunk.start);
        while first < pages {
            if room == 0 {
                context_chunks.push(Vec::new());
                room = max_pages;
            }
            let end = first + room.min(pages - first);
            context_chunks.last_mut().expect("a context chunk is open").push(ContextPages { chunk, pages: first..end });
            room -= end - first;
            first = end;
        }
    }
    context_chunks
}

/// One launch's work.
pub(super) struct Schedule {
    pub(super) query_tiles: Vec<QueryTile>,
    pub(super) split_tiles: Vec<SplitTile>,
    /// The blocks of a cluster, which take that many neighbouring tiles.
    pub(super) cluster: usize,
    pub(super) lists: JobLists,
}

impl Schedule {
    pub(super) fn new(contexts: &[ContextPages], table_stride: usize, shape: PrefillShape, limits: Limits) -> Self {
        let sections = Sections::new(contexts.iter().map(|context| context.pages.len()).sum(), shape, limits);
        let mut tiles = query_tiles(contexts, table_stride, shape, limits);
        // The longest tiles go first, so that the shortest even out the end.
        tiles.sort_by_key(|tile| (sections.number(tile), Reverse(tile.keys)));
        let (tiles, split_tiles) = match limits.pairing {
            Pairing::Always => (tiles, Vec::new()),
            _ => split(&tiles, longest_part(&tiles, shape, limits)),
        };
        let may_pair = limits.pairing != Pairing::Never && limits.sms > 1 && split_tiles.is_empty();
        let cost = |tiles: &[QueryTile]| tiles.iter().map(job_cost).sum::<usize>();
        let pays = |paired: &[QueryTile]| 100 * cost(paired) <= (100 + MOST_PAIRING_PERCENT) * cost(&tiles);
        let paired = may_pair.then(|| paired(&tiles)).filter(|it| limits.pairing == Pairing::Always || pays(it));
        let (cluster, query_tiles) = paired.map_or((1, tiles), |paired| (2, paired));
        let order = sections.job_order(&query_tiles, cluster);
        let lists = JobLists::new(&order, &query_tiles, shape.kv_heads, cluster, limits.sms);
        Self { query_tiles, split_tiles, cluster, lists }
    }
}

/// The tiles, with those longer than `longest_part` in parts; and how to merge those.
fn split(tiles: &[QueryTile], longest_part: usize) -> (Vec<QueryTile>, Vec<SplitTile>) {
    let mut query_tiles = Vec::new();
    let mut split_tiles = Vec::new();
    let mut parts_at = 0;
    for &tile in tiles {
        let parts = length(&tile).div_ceil(longest_part) as u32;
        if parts == 1 {
            query_tiles.push(tile);
            continue;
        }
        let QueryTile { first_row, tokens, leaves_at, .. } = tile;
        query_tiles.extend((0..parts).map(|index| part(tile, index, parts, parts_at + index * tokens)));
        split_tiles.push(SplitTile { first_row, tokens, parts_at, parts, leaves_at });
        parts_at += parts * tokens;
    }
    if !split_tiles.is_empty() {
        // Parts with the same keys run together, and the short whole tiles even out the end.
        query_tiles.sort_by_key(|tile| (2 * length(tile) <= longest_part, tile.first_expanded));
    }
    (query_tiles, split_tiles)
}

/// The tiles in twos that read the same keys, of which the mask hides those past a tile's own.
fn paired(longest_first: &[QueryTile]) -> Vec<QueryTile> {
    let twos = longest_first.chunk_by(|a, b| a.first_entry == b.first_entry).flat_map(|tiles| tiles.chunks(2));
    let pair = |two: &[QueryTile]| {
        // A tile of no tokens only helps to load. Its spare rows repeat the row before its first.
        let empty = QueryTile { first_row: two[0].first_row + 1, tokens: 0, ..two[0] };
        [two[0], QueryTile { keys: two[0].keys, ..*two.get(1).unwrap_or(&empty) }]
    };
    twos.flat_map(pair).collect()
}

pub(super) fn job_cost(tile: &QueryTile) -> usize {
    length(tile) + JOB_COST
}

/// A tile's keys, in turns of the main loop.
fn length(tile: &QueryTile) -> usize {
    (tile.keys as usize).div_ceil(TILE_KEYS)
}

/// One of a tile's equal parts, which leaves its state at a row of `carried`.
fn part(tile: QueryTile, index: u32, parts: u32, leaves_at: u32) -> QueryTile {
    let start_of = |index: u32| length(&tile) as u32 * index / parts * TILE_KEYS as u32;
    let first_key = start_of(index);
    let pages_before = first_key / PAGE_TOKENS as u32;
    QueryTile {
        first_position: tile.first_position - first_key as i32,
        keys: start_of(index + 1).min(tile.keys) - first_key,
        first_entry: tile.first_entry + pages_before,
        first_expanded: tile.first_expanded + pages_before,
        resumes_at: if index == 0 { tile.resumes_at } else { NOT_CARRIED },
        leaves_at: leaves_at as i32,
        ..tile
    }
}

/// The length above which a tile is split: the one that should end the launch soonest.
fn longest_part(tiles: &[QueryTile], shape: PrefillShape, limits: Limits) -> usize {
    let longest = tiles.iter().map(length).max().unwrap_or(1);
    let cost = |longest_part: usize| {
        let parts = |tile| length(tile).div_ceil(longest_part);
        let split_parts: usize = tiles.iter().map(parts).filter(|&parts| parts > 1).sum();
        let all: usize = tiles.iter().map(|tile| length(tile) + parts(tile) * JOB_COST).sum();
        let evenly_shared = ((all + split_parts * PART_COST) * shape.kv_heads).div_ceil(limits.sms);
        // No SM runs two jobs of more than half the limit in the time of one, so those go in waves.
        let long_parts: usize = tiles.iter().filter(|tile| 2 * length(tile) > longest_part).map(parts).sum();
        let waves = (long_parts * shape.kv_heads).div_ceil(limits.sms);
        let wave = if split_parts > 0 { longest_part + JOB_COST + PART_COST } else { mean_long(tiles) + JOB_COST };
        let merge = if split_parts > 0 { PART_COST } else { 0 };
        let cost = evenly_shared.max(waves * wave).max(longest_part) + merge;
        (split_parts <= spare_parts(shape, limits.sms)).then_some((cost, Reverse(longest_part)))
    };
    let most_parts = spare_parts(shape, limits.sms).min(longest / PART_COST).max(limits.min_key_parts);
    let candidates = (limits.min_key_parts..=most_parts).map(|parts| longest.div_ceil(parts));
    candidates.map_while(cost).min().map_or(longest, |(_, Reverse(longest_part))| longest_part)
}

/// The mean length of the tiles that are more than half as long as the longest.
fn mean_long(tiles: &[QueryTile]) -> usize {
    let longest = tiles.iter().map(length).max().unwrap_or(1);
    let long = || tiles.iter().map(length).filter(|length| 2 * length > longest);
    long().sum::<usize>() / long().count().max(1)
}

fn query_tiles(contexts: &[ContextPages], table_stride: usize, shape: PrefillShape, limits: Limits) -> Vec<QueryTile> {
    let mut query_tiles = Vec::new();
    let mut first_expanded = 0;
    for context in contexts {
        let first_entry = context.entries(table_stride).start;
        let tiles = context.query_tiles(shape, spare_rows(shape, limits.sms));
        query_tiles.extend(tiles.map(|tile| QueryTile {
            first_entry: first_entry + tile.first_entry,
            first_expanded: first_expanded + tile.first_expanded,
            ..tile
        }));
        first_expanded += context.pages.len() as u32;
    }
    query_tiles
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    const H100: Limits = Limits { sms: 132, section_bytes: 24 << 20, min_key_parts: 1, pairing: Pairing::WhereItPays };
    const DEEPSEEK_RANK: PrefillShape = PrefillShape::mla(16);

    /// A row of the batch, and the keys that it has met.
    type State = (u32, Vec<usize>);

    /// Plays a launch and its merge on lists of keys, in place of sums.
    fn play(
        schedule: &Schedule,
        window: Option<usize>,
        carried: &mut HashMap<i32, State>,
        output: &mut HashMap<u32, Vec<usize>>,
    ) {
        let mut leave = |carried: &mut HashMap<_, _>, at: i32, token: u32, (row, keys): State| match at {
            NOT_CARRIED => assert!(output.insert(row, keys).is_none()),
            _ => assert!(carried.insert(at + token as i32, (row, keys)).is_none()),
        };
        for tile in &schedule.query_tiles {
            for token in 0..tile.tokens {
                let (row, mut keys) = match tile.resumes_at {
                    NOT_CARRIED => (tile.first_row + token, Vec::new()),
                    at => carried.remove(&(at + token as i32)).unwrap(),
                };
                assert_eq!(row, tile.first_row + token);
                let end = tile.first_position + token as i32 + 1;
                let start = window.map_or(0, |window| end - window as i32);
                let [start, end] = [start, end].map(|key| key.clamp(0, tile.keys as i32) as usize);
                keys.extend((start..end).map(|key| tile.first_entry as usize * PAGE_TOKENS + key));
                leave(carried, tile.leaves_at, token, (row, keys));
            }
        }
        for tile in &schedule.split_tiles {
            for token in 0..tile.tokens {
                let at = |part| (tile.parts_at + part * tile.tokens + token) as i32;
                let parts = Vec::from_iter((0..tile.parts).map(|part| carried.remove(&at(part)).unwrap()));
                assert!(parts.iter().all(|(row, _)| *row == tile.first_row + token));
                let keys = parts.into_iter().flat_map(|(_, keys)| keys).collect();
                leave(carried, tile.leaves_at, token, (tile.first_row + token, keys));
            }
        }
    }

    fn jobs_of(lists: &JobLists, block: usize) -> Vec<usize> {
        let next = |&job: &usize| usize::try_from(lists.next_jobs[job]).ok();
        std::iter::successors(Some(lists.first_jobs[block] as usize), next).collect()
    }

    fn assert_jobs_run_once_and_pairs_share_keys(schedule: &Schedule, kv_heads: usize, sms: usize) {
        let lists = Vec::from_iter((0..schedule.lists.first_jobs.len()).map(|block| jobs_of(&schedule.lists, block)));
        let mut all = lists.concat();
        all.sort();
        assert!(lists.len() <= sms && all.into_iter().eq(0..schedule.query_tiles.len() * kv_heads));
        let keys = |&job: &usize| {
            let QueryTile { first_entry, first_expanded, keys, .. } = schedule.query_tiles[job / kv_heads];
            (job % kv_heads, first_entry, first_expanded, keys)
        };
        for cluster in lists.chunks(schedule.cluster) {
            assert!(cluster[0].iter().map(keys).eq(cluster[schedule.cluster - 1].iter().map(keys)));
        }
    }

    fn schedule(shape: PrefillShape, start: usize, tokens: usize) -> Schedule {
        let contexts = context_chunks(&[Chunk { first_row: 0, tokens, start, slot: 0 }], shape, usize::MAX).concat();
        Schedule::new(&contexts, 0, shape, H100)
    }

    #[test]
    fn each_token_meets_each_of_its_keys_once_and_in_order() {
        const TABLE_STRIDE: usize = 64;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut split = 0;
        for _ in 0..200 {
            let first = Chunk { first_row: 3, tokens: rng.usize(1..200), start: rng.usize(..3000), slot: 1 };
            let second =
                Chunk { first_row: 3 + first.tokens, tokens: rng.usize(1..50), start: rng.usize(..900), slot: 0 };
            let window = rng.bool().then(|| rng.usize(1..700));
            let shape = PrefillShape { kv_heads: rng.usize(1..20), group: rng.usize(1..=16), window, ..DEEPSEEK_RANK };
            let pairing = if rng.u8(..4) == 0 { Pairing::Always } else { Pairing::WhereItPays };
            let limits = Limits {
                sms: rng.usize(1..150),
                min_key_parts: rng.usize(1..4),
                pairing,
                section_bytes: 1 << rng.usize(16..25),
            };
            let (mut carried, mut output) = Default::default();
            for contexts in context_chunks(&[first, second], shape, rng.usize(1..60)) {
                let schedule = Schedule::new(&contexts, TABLE_STRIDE, shape, limits);
                let end_of_parts = schedule.split_tiles.last().map_or(0, |it| it.parts_at + it.parts * it.tokens);
                assert!(end_of_parts as usize <= spare_rows(shape, limits.sms));
                split += schedule.split_tiles.len();
                assert_jobs_run_once_and_pairs_share_keys(&schedule, shape.kv_heads, limits.sms);
                play(&schedule, window, &mut carried, &mut output);
            }
            assert!(carried.is_empty() && output.len() == first.tokens + second.tokens);
            for Chunk { first_row, tokens, start, slot } in [first, second] {
                let first_key = slot * TABLE_STRIDE * PAGE_TOKENS;
                for token in 0..tokens {
                    let end = start + token + 1;
                    let seen = first_key + window.map_or(0, |window| end.saturating_sub(window))..first_key + end;
                    assert!(output[&((first_row + token) as u32)].iter().copied().eq(seen));
                }
            }
        }
        assert!(split > 100);
    }

    #[test]
    fn keys_are_split_only_where_sms_would_be_idle() {
        let schedule = |start, tokens| schedule(DEEPSEEK_RANK, start, tokens);
        for tokens in [20, 200, 500, 600, 1100] {
            let schedule = schedule(32_000, tokens);
            let jobs = schedule.query_tiles.len() * DEEPSEEK_RANK.kv_heads;
            assert!(100 * jobs >= 85 * jobs.next_multiple_of(H100.sms), "{tokens} tokens make {jobs} jobs");
        }
        for (start, tokens) in [(0, 100), (0, 1024), (0, 8192), (32_000, 1024), (32_000, 8192)] {
            assert!(schedule(start, tokens).split_tiles.is_empty(), "{tokens} after {start}");
        }
    }

    #[test]
    fn only_jobs_of_like_length_are_paired() {
        for (start, tokens, cluster) in [(0, 1024, 1), (0, 8192, 1), (24_576, 8192, 2), (24_576, 1024, 2)] {
            assert_eq!(schedule(DEEPSEEK_RANK, start, tokens).cluster, cluster, "{tokens} after {start}");
        }
        assert_eq!(schedule(PrefillShape::mla(128), 3500, 300).cluster, 1);
    }

    #[test]
    fn the_jobs_that_start_together_read_few_heads_of_a_long_context() {
        let first_jobs = schedule(PrefillShape::mla(128), 0, 4096).lists.first_jobs;
        assert_eq!(first_jobs.iter().map(|job| job % 128).max(), Some(11));
    }
}

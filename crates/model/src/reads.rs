//! Reads each byte once for all of a node's ranks.
//!
//! A tensor that several ranks hold whole, or shard by columns, is read in blocks. The first rank to want a block reads
//! it, and it is kept until the last has had it. A rank that runs too far ahead waits, which bounds the memory.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use octavo_checkpoint::Tensor;
use octavo_ops::WeightError;

const BLOCK_BYTES: usize = 2 << 20;
const MAX_KEPT_BYTES: usize = 256 << 20;
/// When no block has been let go for this long, nobody waits, and what does not fit is read again by the next rank.
const PATIENCE: Duration = Duration::from_secs(10);

/// Whole rows of a tensor, all of which a rank reads.
#[derive(Clone, Debug)]
pub(crate) struct RowSpan<'a> {
    pub(crate) tensor: &'a Tensor,
    pub(crate) rows: Range<usize>,
    pub(crate) row_bytes: usize,
}

/// A tensor's address, and the rows.
type SpanKey = (usize, Range<usize>);

impl<'a> RowSpan<'a> {
    pub(crate) fn whole(tensor: &'a Tensor) -> Self {
        Self { tensor, rows: 0..tensor.shape.iter().product(), row_bytes: tensor.dtype.bitsize() / 8 }
    }

    fn key(&self) -> SpanKey {
        (std::ptr::from_ref(self.tensor).addr(), self.rows.clone())
    }

    fn read_into(&self, first_row: usize, bytes: &mut [u8]) -> Result<(), WeightError> {
        self.tensor.read(first_row * self.row_bytes, bytes).map_err(crate::weights::failed)
    }

    fn read(&self, rows: Range<usize>) -> Result<Vec<u8>, WeightError> {
        let mut bytes = vec![0; rows.len() * self.row_bytes];
        self.read_into(rows.start, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads into this thread's buffer, which spares clearing a new one for each block.
    fn lend(&self, rows: Range<usize>, take: impl FnOnce(&[u8])) -> Result<(), WeightError> {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::default());
        BUFFER.with_borrow_mut(|buffer| {
            let size = rows.len() * self.row_bytes;
            buffer.resize(buffer.len().max(size), 0);
            self.read_into(rows.start, &mut buffer[..size])?;
            take(&buffer[..size]);
            Ok(())
        })
    }
}

#[derive(Debug, Default)]
pub(crate) struct SharedReads {
    /// For each span that several ranks read, how many.
    readers: HashMap<SpanKey, usize>,
    kept: Mutex<Kept>,
    let_go: Condvar,
}

#[derive(Debug, Default)]
struct Kept {
    /// The blocks that some rank has yet to read, by span and first row.
    blocks: HashMap<(SpanKey, usize), Block>,
    bytes: usize,
    last_change: Option<Instant>,
}

type Contents = Arc<OnceLock<Result<Vec<u8>, WeightError>>>;

#[derive(Debug)]
struct Block {
    /// The rows that have yet to be read from this block, summed over the ranks.
    rows_to_give: usize,
    contents: Option<Contents>,
}

impl SharedReads {
    pub(crate) fn among<'a>(ranks: impl Iterator<Item = impl Iterator<Item = RowSpan<'a>>>) -> Self {
        let mut readers = HashMap::new();
        for key in ranks.flat_map(|spans| spans.map(|span| span.key()).collect::<HashSet<_>>()) {
            *readers.entry(key).or_default() += 1;
        }
        readers.retain(|_, count| *count > 1);
        readers.shrink_to_fit();
        Self { readers, ..Self::default() }
    }

    pub(crate) fn is_shared(&self, span: &RowSpan) -> bool {
        self.readers.contains_key(&span.key())
    }

    /// Gives `take` the bytes of some of the span's rows, a few whole rows at a time.
    pub(crate) fn visit(
        &self,
        span: &RowSpan,
        rows: Range<usize>,
        mut take: impl FnMut(&[u8]),
    ) -> Result<(), WeightError> {
        let block_rows = BLOCK_BYTES.div_ceil(span.row_bytes);
        let readers = self.readers.get(&span.key());
        for first in (rows.start - (rows.start - span.rows.start) % block_rows..rows.end).step_by(block_rows) {
            let block = first..span.rows.end.min(first + block_rows);
            let wanted = rows.start.max(first)..rows.end.min(block.end);
            let Some(&readers) = readers else {
                span.lend(wanted, &mut take)?;
                continue;
            };
            let contents = self.claim(span, &block, wanted.len(), readers);
            let bytes = contents.get_or_init(|| span.read(block)).as_ref().map_err(Clone::clone)?;
            take(&bytes[(wanted.start - first) * span.row_bytes..(wanted.end - first) * span.row_bytes]);
        }
        Ok(())
    }

    /// Counts `taken` of a block's rows as given, and finds the place for its bytes.
    fn claim(&self, span: &RowSpan, rows: &Range<usize>, taken: usize, readers: usize) -> Contents {
        let key = (span.key(), rows.start);
        let size = rows.len() * span.row_bytes;
        let mut guard = self.when_room(|kept| kept.blocks.contains_key(&key));
        let Kept { blocks, bytes, last_change } = &mut *guard;
        let block = blocks.entry(key.clone()).or_insert_with(|| {
            let contents = (*bytes < MAX_KEPT_BYTES).then(|| {
                *bytes += size;
                *last_change = Some(Instant::now());
                Contents::default()
            });
            Block { rows_to_give: readers * rows.len(), contents }
        });
        block.rows_to_give = block.rows_to_give.saturating_sub(taken);
        let contents = block.contents.clone().unwrap_or_default();
        if block.rows_to_give == 0 && blocks.remove(&key).is_some_and(|block| block.contents.is_some()) {
            *bytes -= size;
            *last_change = Some(Instant::now());
            self.let_go.notify_all();
        }
        contents
    }

    fn when_room(&self, needs_none: impl Fn(&Kept) -> bool) -> MutexGuard<'_, Kept> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        while kept.bytes >= MAX_KEPT_BYTES
            && !needs_none(&kept)
            && let Some(left) = kept.last_change.and_then(|last| PATIENCE.checked_sub(last.elapsed()))
        {
            kept = self.let_go.wait_timeout(kept, left).unwrap_or_else(PoisonError::into_inner).0;
        }
        kept
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    use octavo_checkpoint::Tensors;

    use super::*;

    const ROW_BYTES: usize = 100_000;

    /// A tensor whose rows start with their numbers, in a sparse file.
    struct Numbered {
        file: File,
        header_bytes: usize,
        tensors: Tensors,
    }

    impl Numbered {
        fn new(rows: usize) -> Self {
            let folder = tempfile::tempdir().unwrap();
            let bytes = rows * ROW_BYTES;
            let header = format!(r#"{{"t":{{"dtype":"U8","shape":[{rows},{ROW_BYTES}],"data_offsets":[0,{bytes}]}}}}"#);
            let header = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
            let file = File::create(folder.path().join("model.safetensors")).unwrap();
            file.write_all_at(&header, 0).unwrap();
            file.set_len((header.len() + bytes) as u64).unwrap();
            for row in 0..rows {
                file.write_all_at(&row.to_le_bytes(), (header.len() + row * ROW_BYTES) as u64).unwrap();
            }
            Self { file, header_bytes: header.len(), tensors: Tensors::open(folder.path()).unwrap() }
        }

        fn span(&self, rows: Range<usize>) -> RowSpan<'_> {
            RowSpan { tensor: self.tensors.get("t").unwrap(), rows, row_bytes: ROW_BYTES }
        }

        fn lose_values(&self) {
            self.file.set_len(self.header_bytes as u64).unwrap();
        }
    }

    /// Reads a span `step` rows at a time, as one rank.
    fn read_all(reads: &SharedReads, span: &RowSpan, step: usize) -> Result<(), WeightError> {
        let mut numbers = Vec::new();
        for first in span.rows.clone().step_by(step) {
            reads.visit(span, first..span.rows.end.min(first + step), |bytes| {
                assert!(reads.kept.lock().unwrap().bytes < MAX_KEPT_BYTES + 2 * BLOCK_BYTES);
                numbers.extend(bytes.chunks(ROW_BYTES).map(|row| usize::from_le_bytes(*row.first_chunk().unwrap())));
            })?;
        }
        assert_eq!(numbers, Vec::from_iter(span.rows.clone()));
        Ok(())
    }

    #[test]
    fn only_the_first_rank_reads_the_file_and_the_last_frees_the_blocks() {
        let numbered = Numbered::new(100);
        let shared = numbered.span(7..90);
        let own = numbered.span(90..100);
        let ranks = [vec![shared.clone()], vec![shared.clone()], vec![shared.clone(), own.clone()]];
        let reads = SharedReads::among(ranks.into_iter().map(Vec::into_iter));
        read_all(&reads, &shared, 13).unwrap();
        numbered.lose_values();
        read_all(&reads, &shared, 1).unwrap();
        read_all(&reads, &shared, 50).unwrap();
        assert!(read_all(&reads, &own, 5).unwrap_err().0.contains("model.safetensors"));
        let kept = reads.kept.lock().unwrap();
        assert_eq!((kept.bytes, kept.blocks.len()), (0, 0));
    }

    #[test]
    fn a_rank_far_ahead_waits_for_the_others_but_not_for_ever() {
        let rows = (MAX_KEPT_BYTES + 8 * BLOCK_BYTES) / ROW_BYTES;
        let numbered = Numbered::new(rows);
        let span = numbered.span(0..rows);
        let reads = SharedReads::among([[span.clone()], [span.clone()]].into_iter().map(IntoIterator::into_iter));
        for others_have_stalled in [false, true] {
            std::thread::scope(|scope| {
                let ahead = scope.spawn(|| read_all(&reads, &span, 40).unwrap());
                while reads.kept.lock().unwrap().bytes < MAX_KEPT_BYTES {
                    std::thread::sleep(Duration::from_millis(1));
                }
                assert!(!ahead.is_finished());
                if others_have_stalled {
                    reads.kept.lock().unwrap().last_change = None;
                    reads.let_go.notify_all();
                    ahead.join().unwrap();
                }
                read_all(&reads, &span, 7).unwrap();
            });
            assert!(reads.kept.lock().unwrap().blocks.is_empty());
        }
    }
}

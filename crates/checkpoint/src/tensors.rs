//! The tensors of a folder's safetensors files. Opening reads and checks the headers alone.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde_json::value::RawValue;

use crate::{CheckpointError, Config, Result, stays_inside};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const SINGLE_FILE: &str = "model.safetensors";
/// The safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Debug)]
struct Shard {
    path: PathBuf,
    file: File,
}

#[derive(Debug)]
pub struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    shard: Arc<Shard>,
    /// Where the values start in the file.
    start: u64,
}

impl Tensor {
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }

    /// Fills `into` from `offset` bytes into the tensor. Any number of threads may read at once.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let read = self.shard.file.read_exact_at(into, self.start + offset as u64);
        read.map_err(|error| self.error(format!("cannot be read: {error}")))
    }

    /// Every value of a small tensor, such as a norm or a scale, which must all be finite.
    pub fn floats(&self) -> Result<Vec<f32>> {
        let mut bytes = vec![0; self.bytes()];
        self.read(0, &mut bytes)?;
        self.floats_from(&bytes)
    }

    /// As [`Self::floats`], from the tensor's bytes where they have been read already.
    pub fn floats_from(&self, bytes: &[u8]) -> Result<Vec<f32>> {
        let floats: Vec<f32> = match self.dtype {
            Dtype::F32 => bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
            Dtype::BF16 => bytes.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
            Dtype::F16 => bytes.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
            Dtype::I64 => bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes) as f32).collect(),
            Dtype::I32 => bytes.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes) as f32).collect(),
            // A scale that is a power of two, of which the last code is NaN.
            Dtype::F8_E8M0 => bytes.iter().map(|&code| 2f64.powi(i32::from(code) - 127) as f32).collect(),
            other => return Err(self.error(format!("is {other}, but must be F32, BF16 or F16"))),
        };
        match floats.iter().find(|value| !value.is_finite()) {
            Some(value) => Err(self.error(format!("holds {value}"))),
            None => Ok(floats),
        }
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> CheckpointError {
        CheckpointError::at(&self.shard.path, format!("tensor `{}` {problem}", self.name))
    }
}

#[derive(Debug)]
pub struct Tensors {
    folder: PathBuf,
    by_name: HashMap<String, Arc<Tensor>>,
}

impl Tensors {
    pub fn open(folder: &Path) -> Result<Self> {
        let index = if folder.join(INDEX).exists() { read_index(folder)? } else { HashMap::new() };
        let files = if index.is_empty() { unindexed_files(folder)? } else { index.values().cloned().collect() };
        let shards: Vec<_> = files.par_iter().map(|file| read_header(&folder.join(file))).collect();

        let mut by_name = HashMap::with_capacity(index.len());
        for (file, tensors) in files.iter().zip(shards) {
            // Where two shards hold a tensor, the index says which one counts.
            for tensor in tensors?.into_iter().filter(|tensor| index.get(&tensor.name).is_none_or(|own| own == file)) {
                if let Some(twin) = by_name.insert(tensor.name.clone(), Arc::new(tensor)) {
                    return Err(twin.error(format!("is also in {file}")));
                }
            }
        }
        if let Some((name, file)) = index.iter().filter(|(name, _)| !by_name.contains_key(*name)).min() {
            let problem = format!("tensor `{name}` is missing, though {INDEX} puts it here");
            return Err(CheckpointError::at(&folder.join(file), problem));
        }
        Ok(Self { folder: folder.into(), by_name })
    }

    pub fn get(&self, name: &str) -> Option<&Arc<Tensor>> {
        self.by_name.get(name)
    }

    pub fn require(&self, name: &str) -> Result<&Arc<Tensor>> {
        self.get(name).ok_or_else(|| CheckpointError::at(&self.folder, format!("tensor `{name}` is missing")))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Tensor> {
        self.by_name.values().map(Arc::as_ref)
    }
}

/// The index's map from each tensor's name to its file.
pub(crate) fn read_index(folder: &Path) -> Result<HashMap<String, String>> {
    let index = Config::read(&folder.join(INDEX))?;
    let files: HashMap<String, String> = index.required("weight_map")?;
    match files.values().find(|file| !stays_inside(file)) {
        Some(file) => Err(index.error("weight_map", format!("names {file:?}, which is outside the model's folder"))),
        None => Ok(files),
    }
}

fn unindexed_files(folder: &Path) -> Result<BTreeSet<String>> {
    let entries = std::fs::read_dir(folder).map_err(|error| CheckpointError::at(folder, error))?;
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let files: BTreeSet<String> = names.filter(|name| name.ends_with(".safetensors")).collect();
    if files.is_empty() {
        return Err(CheckpointError::at(folder, format!("has no {SINGLE_FILE} or {INDEX}; only safetensors are read")));
    }
    Ok(if files.contains(SINGLE_FILE) { BTreeSet::from([SINGLE_FILE.into()]) } else { files })
}

/// A file is the header's length in eight bytes, the header in JSON, and then the tensors end to end.
pub(crate) fn read_header(path: &Path) -> Result<Vec<Tensor>> {
    let unreadable = |error: std::io::Error| CheckpointError::at(path, error);
    let damaged = |problem: String| CheckpointError::at(path, format!("{problem}; download the file again"));
    let shard = Arc::new(Shard { path: path.into(), file: File::open(path).map_err(unreadable)? });
    let file_bytes = shard.file.metadata().map_err(unreadable)?.len();

    let mut prefix = [0; 8];
    shard.file.read_exact_at(&mut prefix[..file_bytes.min(8) as usize], 0).map_err(unreadable)?;
    if &prefix == b"version " {
        return Err(CheckpointError::at(path, "is a Git LFS pointer in place of the weights; run `git lfs pull`"));
    }
    let header_bytes = u64::from_le_bytes(prefix);
    if header_bytes > MAX_HEADER_BYTES || 8 + header_bytes > file_bytes {
        return Err(damaged("is cut short, or is not a safetensors file".into()));
    }
    let mut header = vec![0; header_bytes as usize];
    shard.file.read_exact_at(&mut header, 8).map_err(unreadable)?;
    let mut entries = parse_header(&header).map_err(damaged)?;
    entries.sort_unstable_by_key(|(_, info)| info.data_offsets);

    let data_start = 8 + header_bytes;
    let mut filled = 0;
    let mut tensors = Vec::with_capacity(entries.len());
    for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in entries {
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &side| bits.checked_mul(side));
        if start != filled || bits.is_none_or(|bits| bits % 8 != 0 || end.checked_sub(start) != Some(bits / 8)) {
            return Err(damaged(format!("tensor `{name}` is {dtype} {shape:?}, which does not fit its place")));
        }
        if end as u64 > file_bytes - data_start {
            return Err(damaged(format!("is cut short at {file_bytes} bytes, inside tensor `{name}`")));
        }
        tensors.push(Tensor { name, dtype, shape, shard: shard.clone(), start: data_start + start as u64 });
        filled = end;
    }
    if data_start + filled as u64 != file_bytes {
        return Err(damaged("has bytes after its last tensor".into()));
    }
    Ok(tensors)
}

fn parse_header(header: &[u8]) -> std::result::Result<Vec<(String, TensorInfo)>, String> {
    let mut entries: HashMap<String, &RawValue> =
        serde_json::from_slice(header).map_err(|error| format!("has a damaged header: {error}"))?;
    entries.remove("__metadata__");
    let parse = |(name, entry): (String, &RawValue)| match serde_json::from_str(entry.get()) {
        Ok(info) => Ok((name, info)),
        Err(error) => Err(format!("tensor `{name}` has a damaged header: {error}")),
    };
    entries.into_iter().map(parse).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use safetensors::tensor::TensorView;

    use super::*;

    fn shard(names: &[&str]) -> Vec<u8> {
        let values: Vec<u8> = [1.5, -2.0].into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect();
        let view = TensorView::new(Dtype::BF16, vec![2], &values).unwrap();
        safetensors::serialize(names.iter().map(|name| (name, &view)), None).unwrap()
    }

    fn open(files: &[(&str, &[u8])]) -> Result<Tensors> {
        let folder = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
        Tensors::open(folder.path())
    }

    fn assert_refused(files: &[(&str, &[u8])], expected: &str) {
        let error = open(files).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }

    #[test]
    fn the_index_leads_to_each_shard() {
        let index = (INDEX, br#"{"weight_map": {"a": "one", "b": "two"}}"#.as_slice());
        let tensors = open(&[index, ("one", &shard(&["a"])), ("two", &shard(&["a", "b"]))]).unwrap();
        assert_eq!(tensors.require("b").unwrap().floats().unwrap(), [1.5, -2.0]);
        assert_refused(&[index, ("one", &shard(&["a"]))], "two: No such file");
        assert_refused(&[index, ("one", &shard(&["a"])), ("two", &shard(&["c"]))], "two: tensor `b` is missing");
    }

    #[test]
    fn broken_folders_are_refused_by_name() {
        let whole = shard(&["a", "b"]);
        assert_refused(&[], "has no model.safetensors");
        assert_refused(&[(SINGLE_FILE, &whole[..whole.len() - 1])], "inside tensor `b`");
        assert_refused(&[(SINGLE_FILE, b"version 1\noid sha256:0\n")], "git lfs pull");
        assert_refused(&[("1.safetensors", &whole), ("2.safetensors", &whole)], "is also in 2.safetensors");
        assert_refused(&[(INDEX, br#"{"weight_map": {"a": "../one"}}"#)], "outside the model's folder");
    }

    #[test]
    fn a_tensor_that_ends_inside_a_byte_is_refused() {
        let header = br#"{"a": {"dtype": "F4", "shape": [3], "data_offsets": [0, 1]}}"#;
        let file = [&(header.len() as u64).to_le_bytes(), &header[..], &[0]].concat();
        assert_refused(&[(SINGLE_FILE, &file)], "tensor `a` is F4 [3], which does not fit its place; download");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn a_file_cut_anywhere_is_refused(cut: prop::sample::Index) {
            let whole = shard(&["a", "b"]);
            prop_assert!(open(&[(SINGLE_FILE, &whole[..cut.index(whole.len())])]).is_err());
        }

        #[test]
        fn a_damaged_file_is_refused_or_stays_readable(place: prop::sample::Index, byte in b' '..b'~') {
            let mut bytes = shard(&["a", "b"]);
            *place.get_mut(&mut bytes) = byte;
            for tensor in open(&[(SINGLE_FILE, &bytes)]).iter().flat_map(Tensors::iter) {
                prop_assert!(tensor.read(0, &mut [0; 4]).is_ok());
            }
        }
    }
}

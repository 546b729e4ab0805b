//! A model's folder, from `config.json` to each rank's weights: it is refused with a message, or all of it can be read.
//!
//! An input is a byte for the layout, `config.json`, the index and a shard, with NULs between them. A shard that is a
//! JSON object is a header, and gets the offsets that it lacks and zeros for its tensors.

#![no_main]

use std::fmt::Display;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use octavo_checkpoint::{Dtype, Tensors};
use octavo_model::{Layout, Model, Weights};
use octavo_ops::{KvCacheId, MatrixId, Mesh, Op, Program, VectorId, WeightSource};
use serde::Deserialize;
use serde_json::{Map, Value, json};

const MOST_TENSOR_BYTES: usize = 1 << 22;

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    octavo_fuzz::mutate(data, size, max_size, seed)
});

libfuzzer_sys::fuzz_target!(
    init: rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global().unwrap(),
    |input: &[u8]| {
        let [&[layout], config, index, shard] = octavo_fuzz::parts(input) else { return };
        // Even if its check were broken, the index could then name nothing beyond the folder above the model's.
        if index.contains(&b'/') || index.contains(&b'\\') {
            return;
        }
        let scratch = tempfile::tempdir().unwrap();
        let folder = &scratch.path().join("model");
        fs::create_dir(folder).unwrap();
        fs::write(folder.join("config.json"), config).unwrap();
        if !index.is_empty() {
            fs::write(folder.join("model.safetensors.index.json"), index).unwrap();
        }
        write_shard(&folder.join("model.safetensors"), shard);
        let [tp, dp] = [layout & 3, layout >> 4 & 1].map(|bits| usize::from(bits) + 1);
        let mesh = Mesh { dp, tp, dcp: 1, expert_parallel: layout & 4 != 0 };
        open(folder, Layout { mesh, draft: layout & 8 != 0 }, is_large(config));
    }
);

/// Such a model is valid, and only slow to plan.
fn is_large(config: &[u8]) -> bool {
    let config: Value = serde_json::from_slice(config).unwrap_or_default();
    let size = |key: &str| config[key].as_f64();
    let counts = ["num_hidden_layers", "n_routed_experts", "n_shared_experts", "num_local_experts"];
    let head_dim = size("head_dim").or_else(|| Some(size("hidden_size")? / size("num_attention_heads")?));
    counts.into_iter().any(|key| size(key) > Some(16.0))
        || [head_dim, size("qk_rope_head_dim")].iter().any(|&it| it > Some(65536.0))
}

fn write_shard(path: &Path, shard: &[u8]) {
    #[derive(Deserialize)]
    struct Entry {
        dtype: Dtype,
        shape: Vec<usize>,
    }
    let Ok(mut header) = serde_json::from_slice::<Map<String, Value>>(shard) else {
        return fs::write(path, shard).unwrap();
    };
    let mut end = 0;
    for entry in header.values_mut().filter_map(Value::as_object_mut) {
        let Ok(Entry { dtype, shape }) = Entry::deserialize(&*entry) else { continue };
        let bytes = shape.into_iter().fold(dtype.bitsize(), usize::saturating_mul) / 8;
        let start = end;
        end += bytes.min(MOST_TENSOR_BYTES);
        entry.entry("data_offsets").or_insert(json!([start, end]));
    }
    let header = serde_json::to_vec(&header).unwrap();
    let mut file = File::create(path).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat()).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
}

fn open(folder: &Path, layout: Layout, is_large: bool) -> Option<()> {
    for tensor in accepted(Tensors::open(folder)).iter().flat_map(Tensors::iter) {
        let bits = tensor.shape.iter().fold(tensor.dtype.bitsize(), |bits, side| bits * side);
        assert_eq!(bits % 8, 0, "{tensor:?}");
        if bits > 0 {
            tensor.read(bits / 8 - 1, &mut [0]).unwrap();
        }
    }
    let model = accepted(Model::open(folder)).filter(|_| !is_large)?;
    check_numbers(&accepted(model.program(layout, layout.mesh.ranks() - 1))?);
    let mut ranks = accepted(model.load(layout))?;
    let (program, weights) = ranks.pop().unwrap();
    read_weights(&program, &weights);
    Some(())
}

fn accepted<T>(result: Result<T, impl Display>) -> Option<T> {
    let names_its_cause = |error: &str| ["/model", "tensor-parallel"].iter().any(|name| error.contains(name));
    result.map_err(|error| assert!(names_its_cause(&error.to_string()), "{error}")).ok()
}

/// A setting that becomes infinite or NaN on its way to a kernel would spoil every reply.
fn check_numbers(program: &Program) {
    let numbers = program.ops.iter().flat_map(|op| match op {
        Op::AddNorm(op) => vec![op.scale, op.epsilon],
        Op::Gqa(op) => vec![op.softmax_scale],
        Op::Mla(op) => vec![op.softmax_scale],
        _ => Vec::new(),
    });
    for number in numbers.chain([program.head.scale, program.rope.gain]).chain(program.rope.frequencies.iter().copied())
    {
        assert!(number.is_finite(), "{program:?}");
    }
    program.matrices.iter().for_each(|matrix| assert!(matrix.bytes() > 0, "{matrix:?}"));
}

fn read_weights(program: &Program, weights: &Weights) {
    for (index, matrix) in program.matrices.iter().enumerate() {
        weights.read_rows(MatrixId(index), 0..matrix.experts * matrix.rows, &mut vec![0; matrix.bytes()]).unwrap();
        assert_eq!(weights.scales(MatrixId(index)).unwrap().len(), matrix.scale_count());
    }
    for (index, &length) in program.vectors.iter().enumerate() {
        assert_eq!(weights.vector(VectorId(index)).unwrap().len(), length);
    }
    for index in 0..program.kv_caches.len() {
        accepted(weights.kv_scales(KvCacheId(index)));
    }
}

//! A mutator for inputs that hold JSON. Most of libFuzzer's own mutations break the syntax, and so get no further.

use std::cell::RefCell;

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;
use serde_json::{Value, json};

const POOL_FIELDS: usize = 4096;

thread_local! {
    /// Fields of earlier inputs, to graft onto later ones.
    static POOL: RefCell<Vec<(String, Value)>> = const { RefCell::new(Vec::new()) };
}

/// The first `N` parts of an input, which NULs separate. Those that it lacks are empty.
pub fn parts<const N: usize>(input: &[u8]) -> [&[u8]; N] {
    let mut parts = input.splitn(N, |&byte| byte == 0);
    std::array::from_fn(|_| parts.next().unwrap_or_default())
}

/// Usually changes one value in a part that is a JSON object, and otherwise leaves the input to libFuzzer.
pub fn mutate(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut rng = Rng::with_seed(seed.into());
    let mut parts = Vec::from_iter(data[..size].split(|&byte| byte == 0).map(<[u8]>::to_vec));
    let objects = Vec::from_iter(parts.iter_mut().filter(|part| part.starts_with(b"{")));
    if let Some(part) = rng.choice(objects).filter(|_| rng.u8(..8) > 0)
        && let Ok(mut value) = serde_json::from_slice(part)
    {
        POOL.with_borrow_mut(|pool| change(&mut value, pool, &mut rng));
        *part = value.to_string().into();
        let changed = parts.join(&0);
        if changed.len() <= max_size {
            data[..changed.len()].copy_from_slice(&changed);
            return changed.len();
        }
    }
    fuzzer_mutate(data, size, max_size)
}

fn change(value: &mut Value, pool: &mut Vec<(String, Value)>, rng: &mut Rng) {
    match value {
        Value::Object(fields) if !fields.is_empty() && !pool.is_empty() && rng.u8(..8) == 0 => {
            fields.extend(rng.choice(&*pool).cloned());
        }
        Value::Object(fields) if !fields.is_empty() && rng.u8(..32) > 0 => {
            let key = fields.keys().nth(rng.usize(..fields.len())).unwrap().clone();
            pool.push((key.clone(), fields[&key].clone()));
            if pool.len() > POOL_FIELDS {
                pool.swap_remove(rng.usize(..POOL_FIELDS));
            }
            match rng.u8(..16) {
                0 => drop(fields.shift_remove(&key)),
                1..4 => {
                    let namesakes = Vec::from_iter(pool.iter().filter(|(name, _)| *name == key));
                    fields.extend(rng.choice(namesakes).cloned());
                }
                _ => change(&mut fields[&key], pool, rng),
            }
        }
        Value::Array(items) if !items.is_empty() && rng.u8(..16) > 0 => {
            let [one, other] = [(); 2].map(|()| rng.usize(..items.len()));
            match rng.u8(..12) {
                0 => drop(items.remove(one)),
                1 => items.insert(other, items[one].clone()),
                2 => items.swap(one, other),
                _ => change(&mut items[one], pool, rng),
            }
        }
        Value::String(text) if rng.u8(..4) > 0 => {
            let mut bytes = [text.as_bytes(), &[0; 64]].concat();
            let room = bytes.len();
            let size = fuzzer_mutate(&mut bytes, text.len(), room);
            *text = String::from_utf8_lossy(&bytes[..size]).into();
        }
        Value::Number(_) if rng.u8(..4) > 0 => {
            let power = 1u64 << rng.u32(..64);
            let numbers =
                [json!(rng.i8(-1..17)), json!(power), json!(power - 1), json!(10f64.powi(rng.i32(-323..309)))];
            *value = rng.choice(numbers).unwrap();
        }
        _ => {
            let odd = json!([null, true, false, 0, 1, -1, 0.5, i64::MIN, u64::MAX, "", " ", "é🙂", [], {}, [value]]);
            *value = rng.choice(odd.as_array().unwrap()).unwrap().clone();
        }
    }
}

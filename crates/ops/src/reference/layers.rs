//! The arithmetic of a layer. Sums are taken in f64, so that their order does not matter.

use crate::program::Rope;

pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    assert_eq!(left.len(), right.len());
    // Sums side by side fill the vector registers, and the kernel checks take billions of products.
    let mut sums = [0.0; 16];
    let mut add = |left: &[f32], right: &[f32]| {
        for ((sum, &left), &right) in sums.iter_mut().zip(left).zip(right) {
            *sum += f64::from(left) * f64::from(right);
        }
    };
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<16>(), right.as_chunks::<16>());
    left.iter().zip(right).for_each(|(left, right)| add(left, right));
    add(left_rest, right_rest);
    sums.iter().sum::<f64>() as f32
}

pub fn rms_norm(input: &[f32], weight: &[f32], epsilon: f32) -> Vec<f32> {
    assert_eq!(input.len(), weight.len());
    let scale = 1.0 / (dot(input, input) / input.len() as f32 + epsilon).sqrt();
    input.iter().zip(weight).map(|(value, weight)| value * scale * weight).collect()
}

pub fn swiglu(gate: f32, up: f32) -> f32 {
    gate / (1.0 + (-gate).exp()) * up
}

/// Rotates one head, pairing element `i` with `i + head.len() / 2`.
pub fn rotate_halves(head: &mut [f32], rope: &Rope, position: usize) {
    let half = head.len() / 2;
    rotate(head, rope, position, |pair| (pair, pair + half));
}

/// Rotates one head's rotary part, pairing element `2i` with `2i + 1`.
pub fn rotate_pairs(head: &mut [f32], rope: &Rope, position: usize) {
    rotate(head, rope, position, |pair| (2 * pair, 2 * pair + 1));
}

fn rotate(head: &mut [f32], rope: &Rope, position: usize, elements: impl Fn(usize) -> (usize, usize)) {
    assert_eq!(head.len(), 2 * rope.frequencies.len());
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        let (first, second) = elements(pair);
        let (x, y) = (head[first] * rope.gain, head[second] * rope.gain);
        (head[first], head[second]) = (x * cos - y * sin, y * cos + x * sin);
    }
}

/// `softmax(scale * keys · query) · values`, over at least one key.
pub fn attend(query: &[f32], keys: &[&[f32]], values: &[&[f32]], scale: f32) -> Vec<f32> {
    assert_eq!(keys.len(), values.len());
    let scores: Vec<f32> = keys.iter().map(|key| scale * dot(query, key)).collect();
    let mut sums = vec![0.0; values[0].len()];
    for (weight, value) in softmax(&scores).into_iter().zip(values) {
        for (sum, &element) in sums.iter_mut().zip(*value) {
            *sum += f64::from(weight) * f64::from(element);
        }
    }
    sums.into_iter().map(|sum| sum as f32).collect()
}

pub(super) fn softmax(scores: &[f32]) -> Vec<f32> {
    let largest = largest(scores);
    let weights: Vec<f32> = scores.iter().map(|score| (score - largest).exp()).collect();
    let total = weights.iter().copied().map(f64::from).sum::<f64>() as f32;
    weights.into_iter().map(|weight| weight / total).collect()
}

pub(super) fn largest(values: &[f32]) -> f32 {
    values.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

/// The indices of the `count` largest values, best first. Ties go to the lower index, and NaN comes last.
pub(super) fn best(values: &[f32], count: usize) -> Vec<usize> {
    // Adding zero makes -0 equal to 0.
    let key = |index: usize| values[index].max(f32::NEG_INFINITY) + 0.0;
    let order = |&a: &usize, &b: &usize| key(b).total_cmp(&key(a)).then(a.cmp(&b));
    let mut indices: Vec<usize> = (0..values.len()).collect();
    if count < indices.len() {
        indices.select_nth_unstable_by(count, order);
        indices.truncate(count);
    }
    indices.sort_unstable_by(order);
    indices
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_rotations_differ_in_their_pairs() {
        let rope = Rope { frequencies: vec![std::f32::consts::FRAC_PI_2, 0.0], gain: 2.0 };
        let (mut halves, mut pairs) = ([1.0, 2.0, 3.0, 4.0], [1.0, 2.0, 3.0, 4.0]);
        rotate_halves(&mut halves, &rope, 1);
        rotate_pairs(&mut pairs, &rope, 1);
        assert_eq!(halves.map(f32::round), [-6.0, 4.0, 2.0, 8.0]);
        assert_eq!(pairs.map(f32::round), [-4.0, 2.0, 6.0, 8.0]);
    }

    #[test]
    fn attention_weighs_values_by_the_softmax_of_the_scores() {
        let mixed = attend(&[2.0], &[&[0.0], &[3f32.ln()]], &[&[4.0], &[8.0]], 0.5);
        assert!((mixed[0] - 7.0).abs() < 1e-5);
    }
}

//! Top-k with exact tie-breaking, which routing and sampling share.

pub(super) fn largest(values: &[f32]) -> f32 {
    values.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

/// The indices of the `count` largest values, best first. Ties go to the lower index, and NaN comes last.
pub(super) fn top_k(values: &[f32], count: usize) -> Vec<usize> {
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

//! Parsers for the values that several flags take.

use clap::builder::RangedU64ValueParser;

pub(super) fn count_up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

/// A positive number with vLLM's suffixes: `k`, `m` and `g` are powers of 1,000, and their capitals of 1,024.
pub(crate) fn size(text: &str) -> Result<usize, &'static str> {
    let units = [('k', 1e3), ('m', 1e6), ('g', 1e9), ('K', 1024.0), ('M', 1048576.0), ('G', 1073741824.0)];
    let suffixed =
        units.into_iter().find_map(|(suffix, unit)| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * unit));
    let value = suffixed.or_else(|| text.parse().ok().filter(|value: &f64| value.fract() == 0.0));
    let value = value.filter(|value| (1.0..1e15).contains(value));
    Ok(value.ok_or("expected a whole number above zero, such as 4096, 4K or 1.5G")?.round() as usize)
}

/// Gives bytes, and zero only for zero.
pub(super) fn gibibytes(text: &str) -> Result<usize, &'static str> {
    let value = text.parse::<f64>().ok().filter(|value| (0.0..1e6).contains(value));
    Ok((value.ok_or("expected a number of GiB below a million, such as 64 or 0.5")? * f64::from(1 << 30)).ceil()
        as usize)
}

pub(super) fn step_tokens(text: &str) -> Result<usize, &'static str> {
    Some(size(text)?).filter(|&tokens| tokens <= 1 << 18).ok_or("a step holds at most 262144 tokens")
}

pub(super) fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&share| share > 0.0 && share <= 1.0).ok_or("expected a number above 0 and at most 1")
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_read_as_vllm_reads_them() {
        let read = ["1", "1k", "1K", "25.6k", "8G", "1e3"].map(|text| size(text).unwrap());
        assert_eq!(read, [1, 1000, 1024, 25600, 8 << 30, 1000]);
        for bad in ["", "0", "-4", "1.5", "k", "8GB", "nan", "infK", "1e30"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }
}

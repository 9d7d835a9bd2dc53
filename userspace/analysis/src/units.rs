//! Writes numbers for people, the same way everywhere.

use weft_proto::Nanos;

/// Three significant digits of `value`, in the largest of `units` that leaves at least 1.
fn scaled(value: u64, units: &[&str]) -> String {
    let (mut shown, mut unit) = (value as f64, 0);
    while shown >= 999.5 && unit + 1 < units.len() {
        (shown, unit) = (shown / 1000.0, unit + 1);
    }
    let decimals = match shown {
        _ if unit == 0 => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{shown:.decimals$} {}", units[unit])
}

/// Such as `870 ns`, `1.25 ms` or `3600 s`.
pub fn duration(ns: Nanos) -> String {
    scaled(ns, &["ns", "µs", "ms", "s"])
}

/// Such as `512 B` or `1.05 MB`, in powers of 1,000.
pub fn bytes(bytes: u64) -> String {
    scaled(bytes, &["B", "kB", "MB", "GB", "TB", "PB"])
}

/// Such as `4,300,000`.
pub fn count(count: u64) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// A share of 1, such as `31%` or `0.4%`.
pub fn percent(share: f64) -> String {
    let percent = share * 100.0;
    let decimals = usize::from(percent != 0.0 && percent.abs() < 9.95);
    format!("{percent:.decimals$}%")
}

/// Sorted ranks, such as `rank 3`, `ranks 0-3,8` or, where that would be long, `500 ranks`.
pub fn ranks(ranks: &[u32]) -> String {
    let spell = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs: Vec<_> = ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(spell).collect();
    match ranks {
        [rank] => format!("rank {rank}"),
        _ if (1..=4).contains(&runs.len()) => format!("ranks {}", runs.join(",")),
        _ => format!("{} ranks", count(ranks.len() as u64)),
    }
}

/// `text` as the start of a sentence. A program's name keeps its case.
pub(crate) fn sentence_about(text: &str) -> String {
    match text.strip_prefix("rank") {
        Some(rest) if rest.starts_with([' ', 's']) && !rest.contains("(pid ") => format!("Rank{rest}"),
        _ => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_moves_on_to_the_next_unit() {
        let shown = [0, 999, 1_000, 9_996, 999_499, 999_500, 3_600_000_000_000].map(duration);
        assert_eq!(shown, ["0 ns", "999 ns", "1.00 µs", "10.0 µs", "999 µs", "1.00 ms", "3600 s"]);
        assert_eq!([0, 999, 4_300_000].map(count), ["0", "999", "4,300,000"]);
        assert_eq!([0.0, 0.004, 0.0999, 0.31].map(percent), ["0%", "0.4%", "10%", "31%"]);
    }

    #[test]
    fn ranks_are_runs_until_that_is_long() {
        assert_eq!(ranks(&[3]), "rank 3");
        assert_eq!(ranks(&[0, 1, 2, 3, 8]), "ranks 0-3,8");
        assert_eq!(ranks(&[0, 2, 4, 6, 8]), "5 ranks");
    }
}

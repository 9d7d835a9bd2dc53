//! Keeps the names of a program's ranges few, although many programs put a counter in each.

use std::borrow::Cow;

/// The most names that a process's ranges can have.
pub const MAX_NAMES: usize = 4096;
/// What further ones are called.
pub const OTHERS: &str = "[other ranges]";
const MAX_BYTES: usize = 256;

/// `name` without the numbers that PyTorch adds, and cut to a length.
pub fn trimmed(name: &str) -> &str {
    let name = &name[..name.floor_char_boundary(MAX_BYTES)];
    let end = [", seq = ", ", op_id = "].iter().filter_map(|mark| name.find(mark)).min();
    if name.starts_with("ProfilerStep#") { "ProfilerStep" } else { &name[..end.unwrap_or(name.len())] }
}

/// The name for a range called `name`, in a process that has `known` names and not this one. Once half the names are
/// used, each run of digits becomes `#`.
pub fn generalised(name: &str, known: usize) -> Cow<'_, str> {
    if known < MAX_NAMES / 2 {
        return name.into();
    }
    let mut letters = Vec::from_iter(name.chars().map(|it| if it.is_ascii_digit() { '#' } else { it }));
    letters.dedup_by(|a, b| (*a, *b) == ('#', '#'));
    String::from_iter(letters).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_leave_names() {
        assert_eq!(
            ["ProfilerStep#12", "aten::mm, seq = 4, op_id = 9", "layer 3"].map(trimmed),
            ["ProfilerStep", "aten::mm", "layer 3"]
        );
        assert_eq!(
            [0, MAX_NAMES / 2].map(|known| generalised("step 120 of 3", known)),
            ["step 120 of 3", "step # of #"]
        );
        assert_eq!(trimmed(&"é".repeat(200)).chars().count(), 128);
    }
}

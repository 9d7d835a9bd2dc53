//! Reads a perf map, in which a runtime names the code that it generates: a line of `START SIZE name` for each function.
//!
//! The file is the program's own, so it may hold anything. It is streamed, and only the names that are asked for are kept.

use std::io::{BufRead, BufReader, Read};
use std::rc::Rc;

use crate::source::MAX_READ;

/// The rest of a longer line is skipped.
const MAX_LINE_BYTES: u64 = 1024;
/// The rest of a map is skipped once it has named addresses this often.
const MAX_NAMINGS: usize = 1 << 28;

/// The name of each of the sorted `addresses`, where `map` has one. Code is replaced, so a later line wins.
pub fn names(map: impl Read, addresses: &[u64]) -> Vec<Option<Rc<str>>> {
    let (mut map, mut line) = (BufReader::new(map.take(MAX_READ)), Vec::new());
    let mut names = vec![None; addresses.len()];
    let mut namings = 0;
    while namings < MAX_NAMINGS
        && map.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|bytes| bytes > 0)
    {
        if let Some((start, end, name)) = parse(&String::from_utf8_lossy(&line)) {
            let [first, last] =
                [start, end].map(|limit| addresses.partition_point(|&address| address < limit));
            names[first..last].fill((first < last).then(|| Rc::from(name)));
            namings += last - first;
        }
        if !line.ends_with(b"\n") && map.skip_until(b'\n').is_err() {
            break;
        }
        line.clear();
    }
    names
}

fn parse(line: &str) -> Option<(u64, u64, &str)> {
    /// No function is as large. A line that claims it would name everything, again and again.
    const MAX_FUNCTION_BYTES: u64 = 16 << 20;
    let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    let (start, rest) = line.trim().split_once(char::is_whitespace)?;
    let (size, name) = rest.trim_start().split_once(char::is_whitespace)?;
    let (start, size) = (hex(start)?, hex(size).filter(|&size| size <= MAX_FUNCTION_BYTES)?);
    Some((start, start.checked_add(size)?, name.trim_start()))
}

#[test]
fn the_last_line_wins_and_nonsense_is_skipped() {
    let long = format!("500 10 {}\n", "x".repeat(5000));
    let lines = ["100 20 old\n", "0x0110 0x10\tvoid Hot.run(int, long)\r\n", "zz 1 a\n", "200 10\n", &long];
    let mut map = lines.concat().into_bytes();
    map.extend(b"0 ffffffffff all\nffffffffffffffff 2 wraps\n600 1 \xff");
    let names = names(&map[..], &[0x100, 0x11f, 0x120, 0x200, 0x500, 0x600]);
    let expected =
        [Some("old"), Some("void Hot.run(int, long)"), None, None, Some(&long[7..1024]), Some("\u{fffd}")];
    assert_eq!(Vec::from_iter(names.iter().map(Option::as_deref)), expected);
}

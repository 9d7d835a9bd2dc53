//! Where each version of CPython keeps its frames, and how it encodes their names and lines.
//!
//! The inline library reads its own thread's frames, and the BPF programs those of the running thread. Both send
//! a frame as two words: its code object's address, or-ed with [`ENTRY`], and its place in that code.
#![forbid(unsafe_code)]

mod layout;
mod lines;

pub use layout::{Layout, is_interpreter};
pub use lines::line_at;

/// Marks the outermost of the frames that one call of [`EVALUATOR`] runs. From Python 3.12 on, that one has no code.
pub const ENTRY: u64 = 1;
/// The native function that runs Python code.
pub const EVALUATOR: &str = "_PyEval_EvalFrameDefault";
/// The variable from which the interpreter's threads are found.
pub const RUNTIME: &str = "_PyRuntime";

/// The text of a string object whose characters have `width` bytes each.
pub fn text(width: u8, characters: &[u8]) -> Option<String> {
    let character = |bytes: &[u8]| {
        let code = bytes.iter().rev().fold(0, |code, &byte| code << 8 | u32::from(byte));
        char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
    };
    [1, 2, 4].contains(&width).then(|| characters.chunks_exact(width.into()).map(character).collect())
}

#[test]
fn strings_of_each_width_are_read() {
    assert_eq!(text(1, b"gr\xf6\xdfe").unwrap(), "größe");
    assert_eq!(text(2, &[0xb1, 3, 0x2e, 0, 0xff]).unwrap(), "α.");
    assert_eq!(text(4, &[0x0d, 0xf4, 1, 0, 0, 0xd8, 0, 0]).unwrap(), "🐍\u{fffd}");
    assert_eq!(text(0, b"x"), None);
}

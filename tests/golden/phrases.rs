//! What `format-2.weft` holds: a loop whose calls are phrases. The file is frozen, so this is too.

use weft_proto::*;

/// The file as the first release of format 2 wrote it.
pub const GOLDEN: &[u8] = include_bytes!("format-2.weft");

/// The times and events of its one thread. There are more different phrases than a chunk can name.
pub fn said() -> Vec<(Nanos, Vec<Kind>)> {
    let phrase = |turn: u64| match turn % 3 {
        0 => vec![Kind::Lock { lock: 7 }, Kind::Moved { bytes: Bytes(8) }],
        1 => vec![Kind::Control { level: -1 }],
        _ => vec![Kind::Moved { bytes: Bytes(turn % 210) }],
    };
    (0..600).map(|turn| (1000 + turn / 2 * 300, phrase(turn))).collect()
}

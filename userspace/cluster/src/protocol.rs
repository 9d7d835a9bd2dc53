//! What a rank's weft and its node's recorder say to each other.
//!
//! The rank sends requests. The recorder sends texts for the user, each ended by a zero byte. An empty one lets
//! the rank run, and the end of the connection lets its weft exit.

/// Its kind, and two numbers.
pub type Request = [[u8; 4]; 3];

/// Record this held child of mine, which is this world rank.
pub const JOIN: u32 = 1;
/// My rank has ended with this status.
pub const DONE: u32 = 2;
/// The job is being ended, so finish the file now.
pub const STOP: u32 = 3;

pub fn request(kind: u32, first: u32, second: u32) -> Request {
    [kind, first, second].map(u32::to_ne_bytes)
}

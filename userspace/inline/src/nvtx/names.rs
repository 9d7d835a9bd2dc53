//! Numbers the names of the process's ranges. The table has no lock, so a fork cannot leave one held.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use rustc_hash::FxBuildHasher;
use weft_apis::ranges::{self, MAX_NAMES, OTHERS};
use weft_wire::note::FIRST_RANGE;

use crate::sandbox;
use crate::session::KeepErrno;

/// The number past these is that of [`OTHERS`].
pub const PLACES: usize = 2 * MAX_NAMES;

static TABLE: [AtomicPtr<String>; PLACES] = [const { AtomicPtr::new(std::ptr::null_mut()) }; PLACES];
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// A place in the table.
#[derive(Clone, Copy)]
pub struct Name(pub u16);

fn text_at(place: usize) -> Option<&'static String> {
    // SAFETY: entries are never freed.
    unsafe { TABLE.get(place)?.load(Acquire).as_ref() }
}

/// The place of `text`, or else the one that it would get.
fn find(text: &str) -> Result<Name, usize> {
    let mut place = FxBuildHasher.hash_one(text) as usize % PLACES;
    while let Some(known) = text_at(place) {
        if known == text {
            return Ok(Name(place as u16));
        }
        place = (place + 1) % PLACES;
    }
    Err(place)
}

impl Name {
    const OTHERS: Self = Self(PLACES as u16);

    pub fn of(text: &str) -> Self {
        let text = if text.is_empty() { "[unnamed]" } else { ranges::trimmed(text) };
        find(text).unwrap_or_else(|_| if sandbox::is_closed() { Self::OTHERS } else { Self::add(text) })
    }

    #[cold]
    fn add(text: &str) -> Self {
        let (_errno, text) = (KeepErrno::new(), ranges::generalised(text, COUNT.load(Relaxed)));
        loop {
            let place = match find(&text) {
                Ok(name) => return name,
                Err(_) if COUNT.load(Relaxed) >= MAX_NAMES => return Self::OTHERS,
                Err(place) => place,
            };
            // A copy that loses a race for its place is left allocated.
            let copy = Box::into_raw(Box::new(text.to_string()));
            if TABLE[place].compare_exchange(std::ptr::null_mut(), copy, AcqRel, Acquire).is_ok() {
                COUNT.fetch_add(1, Relaxed);
            }
        }
    }

    /// What the program keeps in place of its text. It is never null.
    pub fn handle(self) -> usize {
        usize::from(self.0) + 1
    }

    pub fn of_handle(handle: usize) -> Self {
        Self(handle.wrapping_sub(1).min(PLACES) as u16)
    }

    pub fn text(self) -> &'static str {
        text_at(self.0.into()).map_or(OTHERS, |text| text)
    }

    /// What a block calls its ranges.
    pub fn function(self) -> u16 {
        FIRST_RANGE + self.0
    }
}

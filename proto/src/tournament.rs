//! Keeps the earliest of a set of times that change one at a time.
//!
//! A heap would do, but which way it branches is as good as random, and this does not branch at all.

use crate::Nanos;

/// A time, and a number that orders equal times.
type Key = (Nanos, u64);

/// The packed key of a place that is not in use.
const NONE: u128 = u128::MAX;

#[inline]
fn unpack(packed: u128) -> Key {
    ((packed >> 64) as Nanos, packed as u64)
}

/// A binary tree in an array. The leaves are its second half, and each other node is the least below it.
#[derive(Default)]
pub struct Tournament {
    nodes: Vec<u128>,
}

impl Tournament {
    /// The least key of the places in use.
    #[inline]
    pub fn least(&self) -> Option<Key> {
        self.nodes.get(1).map(|packed| unpack(*packed)).filter(|(time, _)| *time != Nanos::MAX)
    }

    /// The least key of the places other than `place`, or the greatest possible.
    #[inline]
    pub(crate) fn least_but(&self, place: usize) -> Key {
        let path = std::iter::successors(Some(self.nodes.len() / 2 + place), |node| Some(node / 2));
        unpack(path.take_while(|&node| node > 1).map(|node| self.nodes[node ^ 1]).fold(NONE, u128::min))
    }

    /// Gives `place` a key, whose time is below the greatest possible.
    #[inline]
    pub fn set(&mut self, place: usize, (time, order): Key) {
        self.store(place, u128::from(time) << 64 | u128::from(order));
    }

    /// Takes `place` out of use.
    pub fn remove(&mut self, place: usize) {
        self.store(place, NONE);
    }

    #[inline]
    fn store(&mut self, place: usize, mut packed: u128) {
        if place >= self.nodes.len() / 2 {
            self.grow(place);
        }
        let mut node = self.nodes.len() / 2 + place;
        while node > 1 {
            self.nodes[node] = packed;
            let rival = self.nodes[node ^ 1];
            packed = std::hint::select_unpredictable(rival < packed, rival, packed);
            node /= 2;
        }
        self.nodes[1] = packed;
    }

    #[cold]
    fn grow(&mut self, place: usize) {
        let old = std::mem::replace(&mut self.nodes, vec![NONE; 2 * (place + 1).next_power_of_two()]);
        old[old.len() / 2..].iter().enumerate().for_each(|(place, packed)| self.store(place, *packed));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn the_least_key_is_known_as_places_come_change_and_go() {
        let (mut tournament, mut keys) = (Tournament::default(), BTreeMap::new());
        let mut random = fastrand::Rng::with_seed(1);
        for step in 1..5000 {
            let (place, key) = (random.usize(..step / 100 + 1), (random.u64(..100), random.u64(..10)));
            if random.u8(..3) == 0 {
                tournament.remove(place);
                keys.remove(&place);
            } else {
                tournament.set(place, key);
                keys.insert(place, key);
            }
            assert_eq!(tournament.least(), keys.values().min().copied());
        }
    }
}

//! A hash map for what is looked up at every call or wait. It never removes a key, so finding one takes half the
//! instructions that the standard map needs, and one cache line in place of two.

use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Open addressing with linear probing, at most half full.
pub struct FlatMap<K, V> {
    slots: Vec<Option<(K, V)>>,
    length: usize,
}

impl<K, V> Default for FlatMap<K, V> {
    fn default() -> Self {
        Self { slots: Vec::new(), length: 0 }
    }
}

impl<K: Copy + Eq + Hash, V: Default> FlatMap<K, V> {
    /// The slot that has `key`, or else the free one for it.
    #[inline(always)]
    fn find(&self, key: K) -> Result<usize, usize> {
        let mask = self.slots.len().wrapping_sub(1);
        let mut place = FxBuildHasher.hash_one(key) as usize & mask;
        while let Some(Some((other, _))) = self.slots.get(place) {
            if *other == key {
                return Ok(place);
            }
            place = (place + 1) & mask;
        }
        Err(place)
    }

    /// The value of `key`.
    #[inline(always)]
    pub fn get(&self, key: K) -> Option<&V> {
        self.slots[self.find(key).ok()?].as_ref().map(|(_, value)| value)
    }

    /// The value of `key`, which is made if it is missing.
    #[inline(always)]
    pub fn entry(&mut self, key: K) -> &mut V {
        match self.find(key) {
            Ok(place) => &mut self.slots[place].as_mut().expect("it was just found").1,
            Err(_) => self.insert(key),
        }
    }

    #[cold]
    #[inline(never)]
    fn insert(&mut self, key: K) -> &mut V {
        if 2 * self.length >= self.slots.len() {
            let larger = std::iter::repeat_with(|| None).take((2 * self.slots.len()).max(4)).collect();
            for (key, value) in std::mem::replace(&mut self.slots, larger).into_iter().flatten() {
                let (Ok(place) | Err(place)) = self.find(key);
                self.slots[place] = Some((key, value));
            }
        }
        let (Ok(place) | Err(place)) = self.find(key);
        self.length += 1;
        &mut self.slots[place].insert((key, V::default())).1
    }

    /// Its entries, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (K, &V)> {
        self.slots.iter().flatten().map(|(key, value)| (*key, value))
    }

    /// Its values, in no order.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.slots.iter_mut().flatten().map(|(_, value)| value)
    }

    /// Moves each value to the key that `rename` gives, where `merge` adds it to what is there. Without one, it goes.
    pub fn rekey(&mut self, rename: impl Fn(K) -> Option<K>, merge: impl Fn(&mut V, V)) {
        let old = std::mem::take(self);
        self.absorb(old, rename, merge);
    }

    /// The same for the values of `other`.
    pub fn absorb(&mut self, other: Self, rename: impl Fn(K) -> Option<K>, merge: impl Fn(&mut V, V)) {
        for (key, value) in other.slots.into_iter().flatten() {
            if let Some(key) = rename(key) {
                merge(self.entry(key), value);
            }
        }
    }
}

impl<K: Serialize, V: Serialize> Serialize for FlatMap<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Vec::from_iter(self.slots.iter().flatten()).serialize(serializer)
    }
}

impl<'de, K: Copy + Eq + Hash + Deserialize<'de>, V: Default + Deserialize<'de>> Deserialize<'de>
    for FlatMap<K, V>
{
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut map = Self::default();
        Vec::<(K, V)>::deserialize(deserializer)?
            .into_iter()
            .for_each(|(key, value)| *map.entry(key) = value);
        Ok(map)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_keeps_the_same_sums_as_a_standard_map_as_it_grows_and_is_rekeyed() {
        let (mut map, mut expected) = (FlatMap::<u32, u64>::default(), BTreeMap::<u32, u64>::new());
        let mut random = fastrand::Rng::with_seed(1);
        for amount in 0..5000 {
            let key = random.u32(..1000) << 12;
            assert_eq!(map.get(key), expected.get(&key));
            *map.entry(key) += amount;
            *expected.entry(key).or_default() += amount;
        }
        assert_eq!(BTreeMap::from_iter(map.iter().map(|(key, sum)| (key, *sum))), expected);
        map.rekey(|key| (key > 0).then_some(7), |sum, more| *sum += more);
        assert_eq!(Vec::from_iter(map.iter()), [(7, &expected.range(1..).map(|(_, sum)| sum).sum())]);
    }
}

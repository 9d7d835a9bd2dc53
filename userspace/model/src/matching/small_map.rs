//! A map that is searched in line while it is small. Most ranks have only a few operations under way.

use std::hash::Hash;

use rustc_hash::FxHashMap;

const IN_LINE: usize = 8;

pub(crate) struct SmallMap<K, V> {
    first: Vec<(K, V)>,
    rest: FxHashMap<K, V>,
}

impl<K, V> Default for SmallMap<K, V> {
    fn default() -> Self {
        Self { first: Vec::new(), rest: FxHashMap::default() }
    }
}

impl<K: Copy + Eq + Hash, V> SmallMap<K, V> {
    #[inline(always)]
    fn place(&self, key: K) -> Option<usize> {
        self.first.iter().position(|(other, _)| *other == key)
    }

    pub fn len(&self) -> usize {
        self.first.len() + self.rest.len()
    }

    #[inline(always)]
    pub fn insert(&mut self, key: K, value: V) {
        match self.get_mut(key) {
            Some(old) => *old = value,
            None => self.insert_new(key, value),
        }
    }

    /// The same for a key that it does not have.
    #[inline(always)]
    pub fn insert_new(&mut self, key: K, value: V) {
        if self.first.len() < IN_LINE {
            self.first.push((key, value))
        } else {
            _ = self.rest.insert(key, value)
        }
    }

    pub fn get(&self, key: K) -> Option<&V> {
        self.place(key).map(|place| &self.first[place].1).or_else(|| self.rest.get(&key))
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: K) -> Option<&mut V> {
        match self.place(key) {
            Some(place) => Some(&mut self.first[place].1),
            None if self.rest.is_empty() => None,
            None => self.rest.get_mut(&key),
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, key: K) -> Option<V> {
        match self.place(key) {
            Some(place) => Some(self.first.swap_remove(place).1),
            None => self.rest.remove(&key),
        }
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.first.iter().map(|(_, value)| value).chain(self.rest.values())
    }
}

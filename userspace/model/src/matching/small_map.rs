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

impl<K: Copy + Eq + Hash, V: Default> SmallMap<K, V> {
    #[inline(always)]
    fn place(&self, key: K) -> Option<usize> {
        self.first.iter().position(|(other, _)| *other == key)
    }

    pub fn len(&self) -> usize {
        self.first.len() + self.rest.len()
    }

    /// Where the value of `key` goes. Writing it there spares a copy.
    #[inline(always)]
    pub fn entry(&mut self, key: K) -> &mut V {
        match self.place(key) {
            Some(place) => &mut self.first[place].1,
            None if !self.rest.is_empty() && self.rest.contains_key(&key) => self.further(key),
            None => self.new_entry(key),
        }
    }

    /// The same for a key that it does not have.
    #[inline(always)]
    pub fn new_entry(&mut self, key: K) -> &mut V {
        if self.first.len() < IN_LINE {
            &mut self.first.push_mut((key, V::default())).1
        } else {
            self.further(key)
        }
    }

    #[inline(never)]
    fn further(&mut self, key: K) -> &mut V {
        self.rest.entry(key).or_default()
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
            None if self.rest.is_empty() => None,
            None => self.rest.remove(&key),
        }
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.first.iter().map(|(_, value)| value).chain(self.rest.values())
    }
}

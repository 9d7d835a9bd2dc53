//! A map that is searched in line while it is small. Mostly only a few requests or teams are open at once.

use std::hash::Hash;

use rustc_hash::FxHashMap;

const IN_LINE: usize = 8;

pub(crate) struct SmallMap<K, V> {
    /// A removed entry keeps its room, so that a new one is written in place and no other is moved.
    first: Vec<(Option<K>, V)>,
    rest: Option<Box<FxHashMap<K, V>>>,
}

impl<K, V> Default for SmallMap<K, V> {
    fn default() -> Self {
        Self { first: Vec::new(), rest: None }
    }
}

impl<K: Copy + Eq + Hash, V: Copy + Default> SmallMap<K, V> {
    #[inline(always)]
    fn place(&self, key: Option<K>) -> Option<usize> {
        self.first.iter().position(|(other, _)| *other == key)
    }

    /// How many entries it has beyond those in line.
    #[inline(always)]
    pub fn overflow(&self) -> usize {
        self.rest.as_ref().map_or(0, |rest| rest.len())
    }

    /// Where the value of `key` is to be written. That spares a copy.
    #[inline(always)]
    pub fn entry(&mut self, key: K) -> &mut V {
        match self.place(Some(key)) {
            Some(place) => &mut self.first[place].1,
            None if self.rest.as_ref().is_some_and(|rest| rest.contains_key(&key)) => self.further(key),
            None => self.new_entry(key),
        }
    }

    /// The same for a key that it does not have.
    #[inline(always)]
    pub fn new_entry(&mut self, key: K) -> &mut V {
        let Some(place) = self.place(None) else { return self.further(key) };
        let (own, value) = &mut self.first[place];
        *own = Some(key);
        value
    }

    #[inline(never)]
    fn further(&mut self, key: K) -> &mut V {
        if self.first.len() < IN_LINE {
            self.first.reserve_exact(1);
            return &mut self.first.push_mut((Some(key), V::default())).1;
        }
        self.rest.get_or_insert_default().entry(key).or_default()
    }

    #[inline(always)]
    pub fn get(&self, key: K) -> Option<&V> {
        self.place(Some(key)).map(|place| &self.first[place].1).or_else(|| self.rest.as_ref()?.get(&key))
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: K) -> Option<&mut V> {
        match self.place(Some(key)) {
            Some(place) => Some(&mut self.first[place].1),
            None => self.rest.as_mut()?.get_mut(&key),
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, key: K) -> Option<V> {
        let Some(place) = self.place(Some(key)) else { return self.rest.as_mut()?.remove(&key) };
        self.first[place].0 = None;
        Some(self.first[place].1)
    }

    pub fn retain(&mut self, wanted: impl Fn(&K) -> bool) {
        self.first.iter_mut().for_each(|(key, _)| *key = key.filter(&wanted));
        self.rest.iter_mut().for_each(|rest| rest.retain(|key, _| wanted(key)));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        let first = self.first.iter().filter_map(|(key, value)| Some((key.as_ref()?, value)));
        first.chain(self.rest.iter().flat_map(|rest| rest.iter()))
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.iter().map(|(_, value)| value)
    }
}

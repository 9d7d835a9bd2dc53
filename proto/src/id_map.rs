//! Maps a file's ids of one kind to the trace's.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use crate::definitions::Table;

/// How far past the highest id so far a new one may lie. Damage leaves holes, but none this wide.
const MAX_ID_JUMP: usize = 1 << 20;
const MAX_ID: usize = 1 << 26;
/// A sparse map hashes the ids from this one on.
const FIRST_HASHED_ID: u32 = 1 << 16;

/// For what can end. A long recording uses any number of ids, and only a few of them at a time.
pub(crate) type SparseIdMap = IdMap<true>;

#[derive(Clone, Debug, Default)]
pub(crate) struct IdMap<const SPARSE: bool = false> {
    indexed: Vec<u32>,
    hashed: FxHashMap<u32, u32>,
    /// Masks an id that the map lacks: 0 drops it, and all ones keep it.
    mask: u32,
}

impl<const SPARSE: bool> IdMap<SPARSE> {
    /// Leaves every id as it is.
    pub fn identity() -> Self {
        Self { mask: u32::MAX, ..Default::default() }
    }

    #[inline]
    pub fn get(&self, id: u32) -> u32 {
        let found = match self.indexed.get(id as usize) {
            None if SPARSE => self.hashed.get(&id),
            found => found,
        };
        found.copied().unwrap_or(id & self.mask)
    }

    /// The trace's id for the file's `id`, from `make` if it is new. 0 if `id` is out of range.
    fn assign(&mut self, id: u32, make: impl FnOnce() -> u32) -> u32 {
        if SPARSE && id >= FIRST_HASHED_ID {
            return *self.hashed.entry(id).or_insert_with(make);
        }
        let id = id as usize;
        if id == 0 || id > MAX_ID.min(self.indexed.len() + MAX_ID_JUMP) {
            return 0;
        }
        if id >= self.indexed.len() {
            self.indexed.resize(id + 1, 0);
        }
        if self.indexed[id] == 0 {
            self.indexed[id] = make();
        }
        self.indexed[id]
    }

    /// For each of the trace's ids, an id of the file that stands for it, or 0.
    pub fn inverse(&self) -> Vec<u32> {
        let hashed = self.hashed.iter().map(|(id, mapped)| (*id, mapped));
        let pairs = (0..).zip(&self.indexed).chain(hashed).filter(|(_, mapped)| **mapped != 0);
        let mut inverse = vec![0; pairs.clone().map(|(_, mapped)| *mapped as usize + 1).max().unwrap_or(0)];
        pairs.for_each(|(id, mapped)| inverse[*mapped as usize] = id);
        inverse
    }

    pub fn own<I, T: Default>(&mut self, id: u32, table: &mut Table<I, T>) -> u32 {
        self.assign(id, || table.add())
    }

    pub fn shared<I, T: Default, K: Hash + Eq>(
        &mut self,
        id: u32,
        table: &mut Table<I, T>,
        known: &mut FxHashMap<K, u32>,
        key: K,
    ) -> u32 {
        self.assign(id, || *known.entry(key).or_insert_with(|| table.add()))
    }
}

impl SparseIdMap {
    /// Forgets the file's `id`, and returns the trace's id for it.
    pub fn remove(&mut self, id: u32) -> Option<u32> {
        let indexed = self.indexed.get_mut(id as usize).map(std::mem::take);
        indexed.or_else(|| self.hashed.remove(&id)).filter(|&mapped| mapped != 0)
    }

    /// Forgets the file's ids whose trace id is not `wanted`.
    pub fn retain(&mut self, wanted: impl Fn(u32) -> bool) {
        self.indexed.iter_mut().filter(|mapped| **mapped != 0 && !wanted(**mapped)).for_each(|it| *it = 0);
        self.hashed.retain(|_, mapped| wanted(*mapped));
    }

    /// The trace's ids that some id of the file stands for.
    pub fn values(&self) -> impl Iterator<Item = u32> {
        self.indexed.iter().chain(self.hashed.values()).copied().filter(|&mapped| mapped != 0)
    }
}

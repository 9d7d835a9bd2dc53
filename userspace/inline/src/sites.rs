//! Where a thread's calls come from.
//!
//! A call path is unwound once, which shows where on the stack its return addresses lie. A later call from the same
//! site and depth has that path if those few words are the same. If the path leads through a Python interpreter, each
//! hash of the Python frames gets a site of its own.

use weft_apis::Api;
use weft_wire::log::{Cell, Log};
use weft_wire::note::{Note, PATHS, Template};

use crate::arch::{self, Caller};
use crate::python::{self, Frames, KnownCodes};
use crate::slot::Slot;
use crate::unwind::{MAX_FRAMES, Unwinder};
use crate::{loaded, meter, redirect, sandbox};

const BUCKETS: usize = 1024;
const MAX_WORDS: usize = 32 << 10;
const NONE: u16 = u16::MAX;
/// No stack pointer has this bit.
const PYTHON: u64 = 1 << 63;

/// A return address, and where it lies.
#[derive(Clone, Copy)]
struct Word {
    place: u64,
    value: u64,
}

impl Word {
    #[inline(always)]
    fn has_changed(&self) -> bool {
        // SAFETY: the place is on this thread's stack, above the stack pointer that the path was found at.
        unsafe { (self.place as *const u64).read_volatile() != self.value }
    }
}

/// One function's calls by one path.
struct Site {
    path: Path,
    cell: Cell<0>,
}

#[derive(Clone, Copy)]
struct Path {
    /// For a path with Python frames, their hash.
    return_address: u64,
    /// 0 if the path is the return address alone. For one with Python frames, [`PYTHON`] and the index of its native path.
    sp: u64,
    first_word: u32,
    /// The value of `Log::losses` when the recorder was told the path.
    told: u32,
    function: u16,
    next: u16,
    words: u8,
    /// How many of them can differ. A whole path ends in the function that started the thread, which stays.
    variable_words: u8,
    /// The word that last told it from another path.
    telltale: u8,
    is_whole: bool,
    /// The call is the runtime's own.
    is_internal: bool,
    /// It is native, and leads through the Python interpreter.
    is_in_python: bool,
}

/// An index into a thread's [`Sites`], until the next search.
#[derive(Clone, Copy)]
pub struct SiteId(u16);

pub struct Sites {
    buckets: [u16; BUCKETS],
    sites: Vec<Site>,
    words: Vec<Word>,
    unwinder: Unwinder,
    known_codes: KnownCodes,
}

#[inline(always)]
fn bucket(return_address: u64, sp: u64) -> usize {
    ((return_address.wrapping_add(sp) as u32).wrapping_mul(0x9e37_79b1) >> (32 - BUCKETS.ilog2())) as usize
}

/// Whether `address` is in a runtime of `api`, or in one of its bindings, plug-ins or interposers.
fn is_in_runtime(address: u64, api: Api) -> bool {
    let is_part = |object: &loaded::Object| {
        let defines = |name: &str| object.defines(name);
        let is_mpi_part = weft_apis::is_fortran_binding(defines)
            || weft_apis::is_mpi_plug_in(&object.path)
            || redirect::is_in_binding(address) && object.is_mpi_interposer();
        !object.path.is_empty() && (api.is_defined_by(defines) || api == Api::Mpi && is_mpi_part)
    };
    loaded::with_holder(address, is_part).unwrap_or(false)
}

impl Sites {
    /// `None` if there is no memory for it.
    pub fn new(unwinder: Unwinder) -> Option<Self> {
        let (mut sites, mut words) = (Vec::new(), Vec::new());
        sites.try_reserve_exact(32).and(words.try_reserve_exact(2 * MAX_FRAMES)).ok()?;
        Some(Self { buckets: [NONE; BUCKETS], sites, words, unwinder, known_codes: KnownCodes::new() })
    }

    /// Gives a thread that was made in advance its stack.
    pub fn set_unwinder(&mut self, unwinder: Unwinder) {
        self.unwinder = unwinder;
    }

    fn clear(&mut self) {
        self.buckets.fill(NONE);
        self.sites.clear();
        self.words.clear();
    }

    /// Code has been unloaded, so an address may now mean something else.
    pub fn forget_code(&mut self) {
        self.clear();
        self.unwinder.forget_code();
    }

    #[inline(always)]
    fn search(&mut self, function: u16, return_address: u64, sp: u64) -> Option<(SiteId, bool)> {
        let mut index = self.buckets[bucket(return_address, sp)];
        loop {
            let site = &mut self.sites.get_mut(usize::from(index))?.path;
            if site.starts_at(function, return_address, sp) {
                let words = site.variable_words(&self.words);
                if site.telltale == 0 || !words.get(usize::from(site.telltale)).is_some_and(Word::has_changed)
                {
                    match words.iter().position(Word::has_changed) {
                        None => return Some((SiteId(index), site.is_internal)),
                        Some(changed) => site.telltale = changed as u8,
                    }
                }
            }
            std::hint::cold_path();
            index = site.next;
        }
    }

    /// The site of a call of `slot`, with its path if `with_path`. `None` if the call is not the program's.
    #[inline(always)]
    pub fn find(&mut self, log: &Log, slot: &Slot, caller: Caller, with_path: bool) -> Option<SiteId> {
        let (return_address, sp) = (caller.program_site()?, if with_path { caller.sp } else { 0 });
        let (site, is_internal) = match self.search(slot.id, return_address, sp) {
            Some(found) => found,
            None => self.add(log, slot, caller, return_address, sp)?,
        };
        if self.is_in_python(site) {
            return self.find_in_python(log, slot, caller, site);
        }
        (!is_internal).then_some(site)
    }

    #[inline(always)]
    fn is_in_python(&self, SiteId(index): SiteId) -> bool {
        self.sites.get(usize::from(index)).is_some_and(|site| site.path.is_in_python)
    }

    /// The hash of the thread's Python frames, if it has any.
    #[inline(always)]
    fn python_hash(&self, native: SiteId) -> Option<u64> {
        // SAFETY: `native` was just found on this thread's stack, and so was its return address in the interpreter.
        self.is_in_python(native).then(|| unsafe { Frames::of_this_thread() })?.map(Frames::fingerprint)
    }

    /// The site of a call by the `native` path, with the thread's Python frames.
    #[inline(never)]
    fn find_in_python(
        &mut self,
        log: &Log,
        slot: &Slot,
        caller: Caller,
        mut native: SiteId,
    ) -> Option<SiteId> {
        let Some(hash) = self.python_hash(native) else { return Some(native) };
        if let Some((site, _)) = self.search(slot.id, hash, PYTHON | u64::from(native.0)) {
            return Some(site);
        }
        if log.is_crowded() {
            return Some(native);
        }
        if !self.make_room() {
            native = self.add(log, slot, caller, caller.program_site()?, caller.sp)?.0;
        }
        let (path, sp) = (self.sites.get(usize::from(native.0))?.path, PYTHON | u64::from(native.0));
        Some(self.insert(Path {
            return_address: hash,
            sp,
            told: 0,
            variable_words: 0,
            is_in_python: false,
            ..path
        }))
    }

    /// Makes room for one more site. Returns false if it has had to forget all others.
    fn make_room(&mut self) -> bool {
        let has_room = self.sites.len() < self.sites.capacity()
            && self.words.capacity() - self.words.len() >= MAX_FRAMES;
        let may_grow = !sandbox::is_closed() && self.sites.len() < PATHS && self.words.len() < MAX_WORDS;
        let mut grow = || self.sites.try_reserve(1).and(self.words.try_reserve(MAX_FRAMES)).is_ok();
        let keeps_all = (has_room || may_grow && grow()) && self.sites.len() < PATHS;
        if !keeps_all {
            self.clear();
        }
        keeps_all
    }

    fn insert(&mut self, path: Path) -> SiteId {
        let index = self.sites.len() as u16;
        let next = std::mem::replace(&mut self.buckets[bucket(path.return_address, path.sp)], index);
        self.sites.push(Site { path: Path { next, ..path }, cell: Cell::default() });
        SiteId(index)
    }

    /// The template of the calls of `slot` from `caller`, if that path has been seen. That of the runtime's own calls is
    /// in no block.
    #[inline(always)]
    pub fn known(&mut self, slot: &Slot, Caller { site, sp, .. }: Caller) -> Option<&Cell<0>> {
        #[cold]
        #[inline(never)]
        fn further(sites: &mut Sites, function: u16, site: u64, sp: u64) -> Option<&Cell<0>> {
            let (mut found, _) = sites.search(function, site, sp)?;
            if let Some(hash) = sites.python_hash(found) {
                (found, _) = sites.search(function, hash, PYTHON | u64::from(found.0))?;
            }
            sites.sites.get(usize::from(found.0)).map(|site| &site.cell)
        }
        let first = usize::from(self.buckets[bucket(site, sp)]);
        let path = &self.sites.get(first)?.path;
        if path.starts_at(slot.id, site, sp)
            && !path.is_in_python
            && !path.variable_words(&self.words).iter().any(Word::has_changed)
        {
            return Some(&self.sites[first].cell);
        }
        further(self, slot.id, site, sp)
    }

    #[cold]
    #[inline(never)]
    fn add(
        &mut self,
        log: &Log,
        slot: &Slot,
        caller: Caller,
        address: u64,
        sp: u64,
    ) -> Option<(SiteId, bool)> {
        let _timer = meter::Timer::start(log);
        // Paths must not take the room that the calls themselves need.
        let sp = if log.is_crowded() { 0 } else { sp };
        let bare = self.search(slot.id, address, 0);
        if sp == 0 && bare.is_some() {
            return bare;
        }
        self.make_room();
        // PyTorch holds both gloo and its callers, and CUPTI calls back from within CUDA.
        let (api, site) = (slot.row.api(), address.wrapping_sub(1));
        let is_internal =
            !slot.starts_region() && !matches!(api, Api::Gloo | Api::Cuda) && is_in_runtime(site, api);
        let first_word = self.words.len();
        let is_whole = sp != 0
            && !is_internal
            && self.unwinder.walk(caller, |place, value| self.words.push(Word { place, value }));
        let mut callers = self.words.iter().skip(first_word).map(|word| arch::code_address(word.value));
        let is_in_python = callers.any(python::holds);
        let words = (self.words.len() - first_word) as u8;
        let path = Path {
            return_address: address,
            sp,
            first_word: first_word as u32,
            told: 0,
            function: slot.id,
            next: NONE,
            words,
            variable_words: words.saturating_sub(is_whole.into()),
            telltale: 0,
            is_whole,
            is_internal,
            is_in_python,
        };
        Some((self.insert(path), is_internal))
    }

    /// Writes the entry of a call from `site`.
    #[inline(always)]
    pub fn write_entry(&mut self, log: &mut Log, SiteId(number): SiteId, time: u64) {
        let Some((earlier, [site, ..])) = self.sites.split_at_mut_checked(number.into()) else { return };
        let (path, words, known_codes) = (&mut site.path, &self.words, &mut self.known_codes);
        log.event(&mut site.cell, time, [], move |log| {
            if std::mem::replace(&mut path.told, log.losses()) != log.losses() {
                let native = earlier.get((path.sp ^ PYTHON) as usize).map(|site| &site.path);
                // SAFETY: this call was found to have Python frames.
                let frames = native.and_then(|_| unsafe { Frames::of_this_thread() });
                frames.into_iter().for_each(|frames| frames.describe(log, known_codes, time));
                native.unwrap_or(path).describe(log, words, number, time);
            }
            Template::Enter { function: path.function, path: number }
        });
    }
}

impl Path {
    #[inline(always)]
    fn starts_at(&self, function: u16, return_address: u64, sp: u64) -> bool {
        self.return_address == return_address && self.sp == sp && self.function == function
    }

    /// Its part of its thread's `words`, as far as they can differ.
    #[inline(always)]
    fn variable_words<'a>(&self, words: &'a [Word]) -> &'a [Word] {
        let first = self.first_word as usize;
        // SAFETY: `add` took the range from the words, which are cleared only with the sites.
        unsafe { words.get_unchecked(first..first + usize::from(self.variable_words)) }
    }

    /// Tells the recorder that this is the path `number`.
    fn describe(&self, log: &mut Log, words: &[Word], number: u16, time: u64) {
        let mut addresses = [self.return_address; MAX_FRAMES];
        let own = words.iter().skip(self.first_word as usize).take(self.words.into());
        addresses[1..].iter_mut().zip(own).for_each(|(to, word)| *to = arch::code_address(word.value));
        let addresses = addresses.get(..=self.words.into()).unwrap_or_default();
        log.note(time, Note::Path { number, whole: self.is_whole, addresses });
    }
}

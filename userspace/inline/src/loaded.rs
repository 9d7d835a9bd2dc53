//! Reads the dynamic sections of the objects that are loaded in this process.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use libc::{Elf64_Phdr, Elf64_Sym};

const DT_PLTRELSZ: u64 = 2;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_JMPREL: u64 = 23;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
const DT_RELACOUNT: u64 = 0x6fff_fff9;
const STT_FUNC: u8 = 2;

/// A relocation: its place, its symbol and type, and its addend.
type Rela = [u64; 3];

/// A loaded executable or library. It is valid while the loader's lock is held, or the object stays loaded.
pub struct Object {
    pub path: Cow<'static, str>,
    pub bias: usize,
    pub headers: &'static [Elf64_Phdr],
    symbols: *mut Elf64_Sym,
    strings: usize,
    gnu_hash: *const u32,
    hash: *const u32,
    relocations: [&'static [Rela]; 2],
}

/// How many objects have ever been loaded, and how many unloaded.
pub fn changes() -> (u64, u64) {
    let mut counts = (0, 0);
    each(&mut |info| {
        counts = (info.dlpi_adds, info.dlpi_subs);
        false
    });
    counts
}

static UNLOADS: AtomicU64 = AtomicU64::new(0);

/// How many objects had been unloaded when code was last loaded.
pub fn unloads() -> u64 {
    UNLOADS.load(Acquire)
}

/// Code has been loaded. If other code was unloaded first, threads must forget what they know of addresses.
pub fn note_unloads() {
    let unloads = changes().1;
    if UNLOADS.swap(unloads, SeqCst) != unloads {
        crate::session::advance_epoch();
    }
}

/// How many threads are in `with_holder`, and how many are forking.
static SEARCHING: AtomicU32 = AtomicU32::new(0);
static FORKING: AtomicU32 = AtomicU32::new(0);

/// Spins until `count` is 0, but not for ever: a signal handler may have interrupted the thread that would lower it.
fn await_none(count: &AtomicU32) {
    const PATIENCE_NS: u64 = 100_000_000;
    let mut deadline = None;
    while count.load(SeqCst) != 0 {
        let now = crate::session::monotonic();
        if now > *deadline.get_or_insert(now + PATIENCE_NS) {
            return;
        }
    }
}

/// glibc leaves the lock on its list of objects held in a child, so a fork must not come in the middle of a search.
pub extern "C" fn before_fork() {
    FORKING.fetch_add(1, SeqCst);
    await_none(&SEARCHING);
}

pub extern "C" fn after_fork_in_parent() {
    FORKING.fetch_sub(1, SeqCst);
}

pub fn after_fork_in_child() {
    [&FORKING, &SEARCHING].into_iter().for_each(|count| count.store(0, SeqCst));
}

/// Runs `work` on the object that holds `address`, while it cannot be unloaded.
pub fn with_holder<T>(address: u64, work: impl FnOnce(&Object) -> T) -> Option<T> {
    SEARCHING.fetch_add(1, SeqCst);
    if FORKING.load(SeqCst) != 0 {
        SEARCHING.fetch_sub(1, SeqCst);
        await_none(&FORKING);
        SEARCHING.fetch_add(1, SeqCst);
    }
    let (mut work, mut result) = (Some(work), None);
    each(&mut |info| {
        // SAFETY: the loader describes an object that it has mapped.
        let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let own = address.wrapping_sub(info.dlpi_addr);
        let holds =
            headers.iter().any(|it| it.p_type == libc::PT_LOAD && own.wrapping_sub(it.p_vaddr) < it.p_memsz);
        if holds {
            // SAFETY: the same.
            result = unsafe { Object::new(info) }.zip(work.take()).map(|(object, work)| work(&object));
        }
        !holds
    });
    SEARCHING.fetch_sub(1, SeqCst);
    result
}

/// The program's own file.
pub fn executable() -> Option<Object> {
    let mut first = None;
    each(&mut |info| {
        // SAFETY: the loader describes an object that it has mapped.
        first = unsafe { Object::new(info) };
        false
    });
    first
}

/// Every loaded object with dynamic symbols, the executable first.
pub fn all() -> Vec<Object> {
    newest(u64::MAX)
}

/// Those among the last `count` to be loaded. The loader adds each at the end of its list.
pub fn newest(count: u64) -> Vec<Object> {
    let (mut objects, mut left) = (Vec::new(), 0u64);
    each(&mut |_| {
        left += 1;
        true
    });
    each(&mut |info| {
        if left <= count {
            // SAFETY: the loader describes an object that it has mapped.
            objects.extend(unsafe { Object::new(info) });
        }
        left = left.saturating_sub(1);
        true
    });
    objects
}

fn each(mut visit: &mut dyn FnMut(&libc::dl_phdr_info) -> bool) {
    unsafe extern "C" fn call(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: both pointers are the ones that `each` and the loader pass.
        let go_on = unsafe { (*visit.cast::<&mut dyn FnMut(&libc::dl_phdr_info) -> bool>())(&*info) };
        (!go_on).into()
    }
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
}

impl Object {
    unsafe fn new(info: &libc::dl_phdr_info) -> Option<Self> {
        let bias = info.dlpi_addr as usize;
        // SAFETY: the headers, the name and the dynamic section are mapped, and the loader has checked them.
        unsafe {
            let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let dynamic = headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC)?;
            let entries = bias.wrapping_add(dynamic.p_vaddr as usize) as *const [u64; 2];
            let entries = || (0..).map(|i| entries.add(i).read()).take_while(|[tag, _]| *tag != 0);
            let value = |wanted| entries().find(|[tag, _]| *tag == wanted).map(|[_, value]| value as usize);
            // The loader relocates these entries only where the section is writable.
            let relative = if dynamic.p_flags & libc::PF_W == 0 { bias } else { 0 };
            let address = |tag| value(tag).map(|address| address.wrapping_add(relative));
            let table = |tag, size| match (address(tag), value(size)) {
                (Some(address), Some(size)) if size > 0 => {
                    std::slice::from_raw_parts(address as *const Rela, size / size_of::<Rela>())
                }
                _ => &[],
            };
            let with_symbols =
                table(DT_RELA, DT_RELASZ).get(value(DT_RELACOUNT).unwrap_or(0)..).unwrap_or_default();
            Some(Self {
                path: info
                    .dlpi_name
                    .as_ref()
                    .map(|name| CStr::from_ptr(name).to_string_lossy())
                    .unwrap_or_default(),
                bias,
                headers,
                symbols: address(DT_SYMTAB)? as *mut Elf64_Sym,
                strings: address(DT_STRTAB)?,
                gnu_hash: address(DT_GNU_HASH).unwrap_or(0) as *const u32,
                hash: address(DT_HASH).unwrap_or(0) as *const u32,
                relocations: [with_symbols, table(DT_JMPREL, DT_PLTRELSZ)],
            })
        }
    }

    fn span(&self, header: &Elf64_Phdr) -> Range<usize> {
        let start = self.bias.wrapping_add(header.p_vaddr as usize);
        start..start + header.p_memsz as usize
    }

    /// The addresses that it occupies.
    pub fn range(&self) -> Range<u64> {
        let spans = || {
            self.headers
                .iter()
                .filter(|header| header.p_type == libc::PT_LOAD)
                .map(|header| self.span(header))
        };
        spans().map(|span| span.start as u64).min().unwrap_or(0)
            ..spans().map(|span| span.end as u64).max().unwrap_or(0)
    }

    /// Its mapped bytes from `address` to the end of their segment.
    pub fn rest_from(&self, address: u64) -> Option<&'static [u8]> {
        let readable =
            self.headers.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_R != 0);
        let span =
            readable.map(|header| self.span(header)).find(|span| span.contains(&(address as usize)))?;
        // SAFETY: the loader has mapped the segment.
        Some(unsafe { std::slice::from_raw_parts(address as *const u8, span.end - address as usize) })
    }

    /// Its `.eh_frame_hdr`.
    pub fn unwind_index(&self) -> Option<&'static [u8]> {
        let span = self.span(self.headers.iter().find(|header| header.p_type == libc::PT_GNU_EH_FRAME)?);
        self.rest_from(span.start as u64)?.get(..span.len())
    }

    /// The protection of the page that holds `address`, once the object is relocated.
    pub fn protection(&self, address: usize, page_size: usize) -> Option<c_int> {
        let holder = |kind| {
            self.headers.iter().find(|header| header.p_type == kind && self.span(header).contains(&address))
        };
        // The loader leaves a last, partial page of RELRO writable.
        if holder(libc::PT_GNU_RELRO).is_some_and(|relro| address < self.span(relro).end & !(page_size - 1)) {
            return Some(libc::PROT_READ);
        }
        let flags = holder(libc::PT_LOAD)?.p_flags;
        let bits =
            [(libc::PF_R, libc::PROT_READ), (libc::PF_W, libc::PROT_WRITE), (libc::PF_X, libc::PROT_EXEC)];
        Some(bits.into_iter().filter(|(flag, _)| flags & flag != 0).map(|(_, bit)| bit).sum())
    }

    fn symbol(&self, index: usize) -> (&Elf64_Sym, &[u8]) {
        // SAFETY: indices come from the object's own tables, and each symbol names a string of its own.
        unsafe {
            let symbol = &*self.symbols.add(index);
            (symbol, CStr::from_ptr((self.strings + symbol.st_name as usize) as *const _).to_bytes())
        }
    }

    /// The name of the symbol at `index`, if it is an import whose address is not the object's own PLT entry.
    fn import_name(&self, index: usize) -> Option<&[u8]> {
        let (symbol, name) = self.symbol(index);
        (symbol.st_shndx == 0 && symbol.st_value == 0).then_some(name)
    }

    /// The indices of the symbols that may be called `name`.
    fn candidates(&self, name: &str, mut visit: impl FnMut(usize)) {
        // SAFETY: this walks the hash tables exactly as the loader does.
        unsafe {
            if let Some(&[buckets @ 1..=u32::MAX, first, bloom_words, _]) =
                self.gnu_hash.cast::<[u32; 4]>().as_ref()
            {
                let hash =
                    name.bytes().fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
                let table = self.gnu_hash.add(4 + bloom_words as usize * 2);
                let mut index = table.add((hash % buckets) as usize).read();
                while index >= first.max(1) {
                    let link = table.add((buckets + index - first) as usize).read();
                    if link | 1 == hash | 1 {
                        visit(index as usize);
                    }
                    index = if link & 1 == 0 { index + 1 } else { 0 };
                }
            } else if let Some(&[buckets @ 1..=u32::MAX, _]) = self.hash.cast::<[u32; 2]>().as_ref() {
                let hash = name.bytes().fold(0u32, |hash, byte| {
                    let hash = (hash << 4).wrapping_add(byte.into());
                    (hash ^ (hash >> 24 & 0xf0)) & 0x0fff_ffff
                });
                let mut index = self.hash.add(2 + (hash % buckets) as usize).read();
                while index != 0 {
                    visit(index as usize);
                    index = self.hash.add((2 + buckets + index) as usize).read();
                }
            }
        }
    }

    fn definitions(&self, name: &str) -> Vec<usize> {
        let mut found = Vec::new();
        self.candidates(name, |index| {
            let (symbol, own_name) = self.symbol(index);
            if symbol.st_shndx != 0 && own_name == name.as_bytes() {
                found.push(index);
            }
        });
        found
    }

    /// Whether it defines `name`.
    pub fn defines(&self, name: &str) -> bool {
        !self.definitions(name).is_empty()
    }

    /// The address of its own `name`.
    pub fn address_of(&self, name: &str) -> Option<usize> {
        Some(self.bias.wrapping_add(self.symbol(*self.definitions(name).first()?).0.st_value as usize))
    }

    /// The address that the object itself uses for its variable `name`, of which the executable may hold a copy.
    pub fn bound_address_of(&self, name: &str) -> Option<usize> {
        let own = self.address_of(name)?;
        let mut bound = None;
        let definitions = self.definitions(name);
        self.each_binding(|place, index| {
            if definitions.contains(&index) {
                // SAFETY: the loader has written a pointer there.
                bound = Some(unsafe { (place as *const usize).read_unaligned() });
            }
        });
        Some(bound.unwrap_or(own))
    }

    /// Each version of the function `name`: where its symbol keeps its value, and its address.
    pub fn functions(&self, name: &str) -> impl Iterator<Item = (usize, usize)> {
        let symbols = self.definitions(name).into_iter().map(|index| self.symbol(index).0);
        symbols.filter(|symbol| symbol.st_info & 0xf == STT_FUNC).map(|symbol| {
            (&raw const symbol.st_value as usize, self.bias.wrapping_add(symbol.st_value as usize))
        })
    }

    /// Whether it may import a symbol that is `wanted`. Undefined symbols come before the hashed ones.
    pub fn may_import(&self, wanted: impl Fn(&[u8]) -> bool) -> bool {
        // SAFETY: the table starts with these four words.
        let header = unsafe { self.gnu_hash.cast::<[u32; 4]>().as_ref() };
        header.is_none_or(|&[_, first, ..]| {
            first <= 1 || (1..first as usize).any(|index| wanted(self.symbol(index).1))
        })
    }

    /// The symbols that it uses and does not define.
    fn imports(&self) -> Vec<&str> {
        let mut names = Vec::new();
        self.each_binding(|_, index| {
            let (symbol, name) = self.symbol(index);
            names.extend(str::from_utf8(name).ok().filter(|_| symbol.st_shndx == 0));
        });
        names
    }

    /// Whether it is a library that stands between the program and MPI.
    pub fn is_mpi_interposer(&self) -> bool {
        !self.path.is_empty() && weft_apis::is_mpi_interposer(|name| self.defines(name), || self.imports())
    }

    /// Calls `visit` with each place that the loader fills with a symbol's address, and that symbol's index.
    pub fn each_binding(&self, mut visit: impl FnMut(usize, usize)) {
        for &[offset, info, addend] in self.relocations.iter().copied().flatten() {
            if addend == 0 && info >> 32 != 0 && crate::arch::is_address_relocation(info as u32) {
                visit(self.bias.wrapping_add(offset as usize), (info >> 32) as usize);
            }
        }
    }

    /// The places of the imports for whose name there is a `wrapper`, each with that.
    pub fn import_writes(&self, wrapper: impl Fn(&[u8]) -> Option<usize>) -> Vec<(usize, usize)> {
        let mut writes = Vec::new();
        self.each_binding(|place, index| {
            let name = self.import_name(index).filter(|_| place.is_multiple_of(8));
            writes.extend(name.and_then(&wrapper).map(|wrapper| (place, wrapper)));
        });
        writes
    }

    /// The places that hold a `wrapped` address, each with the wrapper for its symbol.
    pub fn rebindings(&self, wrapped: &BTreeMap<usize, Vec<(String, usize)>>) -> Vec<(usize, usize)> {
        let mut found = Vec::new();
        self.each_binding(|place, index| {
            // SAFETY: the loader has written a pointer there.
            let old = unsafe { (place as *const usize).read_unaligned() };
            let mut aliases = wrapped.get(&old).filter(|_| place.is_multiple_of(8)).into_iter().flatten();
            found.extend(
                aliases
                    .find(|(name, _)| name.as_bytes() == self.symbol(index).1)
                    .map(|(_, thunk)| (place, *thunk)),
            );
        });
        found
    }
}

//! Finds out once, for each outlined function, which module holds it and what the plan says of it.

use std::ffi::c_int;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::tally::Row;
use crate::glibc;
use crate::loaded::{self, Object};

const SITES: usize = 4096;
const NT_GNU_BUILD_ID: usize = 3;

/// A hash table by `body`. Entries are never freed, because other threads may be reading them.
static TABLE: [AtomicPtr<Site>; SITES] = [const { AtomicPtr::new(null_mut()) }; SITES];

/// `omp_get_level` and `omp_get_max_threads` of the runtime that runs a region. A process can have several.
#[derive(Clone, Copy)]
pub struct Runtime {
    pub level: extern "C" fn() -> c_int,
    pub max_threads: extern "C" fn() -> c_int,
}

struct Module {
    bias: usize,
    path: PathBuf,
    build_id: String,
}

/// One outlined function.
pub struct Site {
    body: usize,
    /// For a library's function, how many objects had been unloaded. After another, its address may be reused.
    unloads: Option<u64>,
    module: Option<&'static Module>,
    pub runtime: Option<Runtime>,
    pub threads: Option<u32>,
    pub row: Option<Row>,
}

fn entry(slot: &AtomicPtr<Site>) -> Option<&'static Site> {
    // SAFETY: a slot is null, or points to a site that is never freed or changed.
    unsafe { slot.load(Acquire).as_ref() }
}

/// `None` if the table is full.
pub fn find(body: usize, fork: usize) -> Option<&'static Site> {
    for slot in TABLE.iter().cycle().skip((body >> 4) % SITES).take(SITES) {
        let old = entry(slot);
        match old {
            Some(site) if site.body != body => continue,
            Some(site) if site.is_current() => return old,
            _ => {}
        }
        let new: &'static Site = Box::leak(Box::new(Site::new(body, fork, old)));
        let pointer = |site: &Site| std::ptr::from_ref(site).cast_mut();
        // A thread that loses this race still has a right answer.
        let _ = slot.compare_exchange(old.map_or(null_mut(), pointer), pointer(new), AcqRel, Acquire);
        return Some(new);
    }
    None
}

impl Site {
    fn new(body: usize, fork: usize, old: Option<&Self>) -> Self {
        let (unloads, objects) = (loaded::changes().1, loaded::all());
        let holder =
            |address: usize| objects.iter().find(|object| object.range().contains(&(address as u64)));
        let object = holder(body);
        let module = object.and_then(Module::of);
        let address = module.map_or(0, |module| body.wrapping_sub(module.bias) as u64);
        let threads = module.and_then(|module| {
            let orders = super::orders()?.0.iter().find(|orders| orders.build_id == module.build_id)?;
            Some(orders.threads.iter().find(|(at, _)| *at == address)?.1)
        });
        let unchanged = |old: &&Self| old.module.zip(module).is_some_and(|(old, new)| old.is(new));
        let new_row = || module.and_then(|module| Row::new(address, &module.build_id, &module.path));
        Self {
            body,
            unloads: (!object.is_some_and(|object| object.path.is_empty())).then_some(unloads),
            module,
            runtime: holder(fork).and_then(Runtime::of),
            threads,
            row: old.filter(unchanged).map_or_else(new_row, |old| old.row),
        }
    }

    fn is_current(&self) -> bool {
        self.unloads.is_none_or(|unloads| unloads == loaded::changes().1)
    }
}

impl Runtime {
    fn of(object: &Object) -> Option<Self> {
        let query = |name| {
            let address = object.address_of(name)?;
            // SAFETY: the OpenMP specification gives both functions this signature.
            Some(unsafe { std::mem::transmute::<usize, extern "C" fn() -> c_int>(address) })
        };
        Some(Self { level: query("omp_get_level")?, max_threads: query("omp_get_max_threads")? })
    }
}

impl Module {
    fn of(object: &Object) -> Option<&'static Self> {
        let known = || TABLE.iter().filter_map(entry).filter_map(|site| Some((site, site.module?)));
        if let Some((_, module)) =
            known().find(|(site, module)| module.bias == object.bias && site.is_current())
        {
            return Some(module);
        }
        let is_program = object.path.is_empty();
        let file = if is_program { "/proc/self/exe" } else { &object.path };
        let build_id = match build_id(object) {
            Some(bytes) => weft_steer::hex(bytes),
            None => File::open(file).and_then(weft_steer::content_id).ok()?,
        };
        let module =
            Self { bias: object.bias, path: glibc::canonicalize(file).unwrap_or(file.into()), build_id };
        if !known().any(|(_, other)| other.is(&module)) {
            module.warn_if_unplanned(is_program);
        }
        Some(Box::leak(Box::new(module)))
    }

    fn is(&self, other: &Self) -> bool {
        (self.bias, &self.build_id) == (other.bias, &other.build_id)
    }

    /// `weft run` has become the program by now, so nobody else can say that a plan does not fit.
    fn warn_if_unplanned(&self, is_program: bool) {
        let Some(plan) = super::orders().map(|orders| &orders.0).filter(|plan| !plan.is_empty()) else {
            return;
        };
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        let problem = match plan.iter().find(|planned| planned.name == name) {
            _ if plan.iter().any(|planned| planned.build_id == self.build_id) => return,
            Some(_) => "is for another build of",
            None if is_program => "has nothing for",
            None => return,
        };
        let line = format!("weft: the plan {problem} {name:?}, whose regions keep their default threads\n");
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

fn build_id(object: &Object) -> Option<&[u8]> {
    object.headers.iter().filter(|header| header.p_type == libc::PT_NOTE).find_map(|header| {
        let (start, size) = (object.bias.wrapping_add(header.p_vaddr as usize), header.p_memsz as usize);
        object.protection(start, 1).filter(|protection| protection & libc::PROT_READ != 0)?;
        // SAFETY: the segment lies in a readable mapping of a loaded object.
        let mut notes = unsafe { std::slice::from_raw_parts(start as *const u8, size) };
        let align = |size: usize| size.next_multiple_of(if header.p_align == 8 { 8 } else { 4 });
        loop {
            let [name_size, size, kind] =
                notes.as_chunks().0.first_chunk::<3>()?.map(|word| u32::from_ne_bytes(word) as usize);
            let value = align(12 + name_size);
            if kind == NT_GNU_BUILD_ID && notes.get(12..12 + name_size)? == b"GNU\0" && size > 0 {
                return notes.get(value..value + size);
            }
            notes = notes.get(align(value + size)..)?;
        }
    })
}

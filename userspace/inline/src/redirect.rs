//! Sends a runtime's functions to the wrappers.
//!
//! It changes the runtime's own symbols, so that every later lookup finds a wrapper: lazy binding, new
//! libraries, `RTLD_LOCAL` and `dlsym` alike. Then it changes the slots that were bound already.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use weft_apis::{Api, BODY, Function, OmpOp, Op, Spelling};
use weft_wire::handshake::{TRAMPOLINE_BYTES, TRAMPOLINE_TARGET, Unrecorded};

use crate::arch::Stub;
use crate::call::{Plain, Wrapper};
use crate::loaded::{self, Object};
use crate::mpi::Library;
use crate::patch::{self, Patch};
use crate::slot::{self, Kind, Slot};
use crate::{arch, cuda, gloo, mapping, mpi, nccl, opencl, openmp, plan, python, session, thread};

/// The functions of the C library that can install a seccomp filter.
const SANDBOX_IMPORTS: &[&str] = &["prctl", "syscall"];

struct State {
    /// The loader's count at the last scan.
    loads: u64,
    /// The symbols that were changed.
    patches: Vec<Patch>,
    /// The MPI library that interposers pass their calls on to.
    mpi: Option<&'static Library>,
}

static STATE: Mutex<State> = Mutex::new(State { loads: 0, patches: Vec::new(), mpi: None });
static HAS_RUNTIME: AtomicBool = AtomicBool::new(false);
/// The program has a runtime that calls the library back, and so has no wrappers.
static EXPECTS_CALLBACKS: AtomicBool = AtomicBool::new(false);
static BINDINGS: [[AtomicU64; 2]; 8] = [const { [AtomicU64::new(0), AtomicU64::new(0)] }; 8];
static BINDING_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Whether the process has loaded a traced runtime.
pub fn has_runtime() -> bool {
    HAS_RUNTIME.load(Relaxed)
}

/// Whether `address` is in a library of Fortran bindings, or in an interposer.
#[inline(always)]
pub fn is_in_binding(address: u64) -> bool {
    let mut bindings = BINDINGS.iter().take(BINDING_COUNT.load(Acquire));
    bindings.any(|[start, end]| (start.load(Relaxed)..end.load(Relaxed)).contains(&address))
}

/// The wrappers made in one scan.
#[derive(Default)]
struct Wrapped {
    /// By real address: each name that it has, with its thunk.
    thunks: BTreeMap<usize, Vec<(String, usize)>>,
    /// The symbols of the object at hand that are to change.
    writes: Vec<(usize, usize)>,
    /// Why some function was left as it is.
    failure: Option<Unrecorded>,
}

impl Wrapped {
    fn add(&mut self, object: &Object, name: String, kind: Kind, id: u16, make: impl Fn(Slot) -> Slot) {
        for (place, real) in object.functions(&name).filter(|(_, real)| !arch::is_thunk(*real)) {
            let fits = |slot: &Slot| (slot.kind, slot.id) == (kind, id);
            if let Some((thunk, _)) = slot::thunk_for(real, fits, || make(Slot::new(kind, id, real))) {
                self.writes.push((place, thunk.wrapping_sub(object.bias)));
                self.thunks.entry(real).or_default().push((name.clone(), thunk));
            } else {
                self.failure = Some(Unrecorded::Wrappers);
            }
        }
    }

    /// Changes the symbols of `object` that were added.
    fn apply(&mut self, object: &Object) -> Vec<Patch> {
        let (wanted, writes) = (self.writes.len(), std::mem::take(&mut self.writes));
        let patches = patch::apply(object, writes);
        if patches.len() < wanted {
            self.failure = Some(Unrecorded::ReadOnly);
        }
        patches
    }

    fn add_runtime(
        &mut self,
        object: &Object,
        api: Api,
        library: Option<&'static Library>,
        wanted: impl Fn(&Function) -> bool,
    ) {
        let kmp =
            object.address_of("__kmpc_global_thread_num").zip(object.address_of("__kmpc_push_num_threads"));
        for (id, row) in (0..).zip(weft_apis::functions()).filter(|(_, row)| row.api() == api && wanted(row))
        {
            let kind = if session::skips(id) { Kind::Skipped } else { Kind::Call };
            // A function that is left out needs a thunk only to reach the OpenCL layer.
            for name in row.symbols().into_iter().filter(|_| kind == Kind::Call || api == Api::OpenCl) {
                let try_lock = openmp::try_function(object, &name);
                let is_word = openmp::takes_word(object, &name);
                let make = |slot: Slot| {
                    let (wrapper, stub) = match row.op {
                        _ if kind == Kind::Skipped => (Wrapper::BYPASS, Stub::None),
                        Op::Mpi(op) => (mpi::wrapper(row, op, library), Stub::None),
                        Op::OpenMp(op) => openmp::wrapper(row, op, try_lock.is_some(), is_word),
                        Op::Gloo(op) => (gloo::wrapper(op), Stub::None),
                        Op::Nccl => (Wrapper::logged::<nccl::Operation>(), Stub::None),
                        Op::OpenCl(_) | Op::Nvtx | Op::Cuda(_) => (Wrapper::logged::<Plain>(), Stub::None),
                    };
                    let replacement =
                        (api == Api::OpenCl).then(|| opencl::replacement(&row.name, slot.real as *const ()));
                    let target = replacement.flatten().map_or(slot.real, |address| address as usize);
                    let try_lock = try_lock.filter(|_| arch::HAS_STUBS).unwrap_or(0);
                    Slot {
                        wrapper,
                        stub,
                        target,
                        try_lock,
                        home: object.range().into(),
                        mpi: library,
                        kmp,
                        ..slot
                    }
                };
                self.add(object, name.clone(), kind, id, make);
            }
        }
    }

    fn add_bindings(&mut self, object: &Object) {
        let (range, count) = (object.range(), BINDING_COUNT.load(Relaxed));
        if !is_in_binding(range.start) {
            let Some([start, end]) = BINDINGS.get(count) else {
                return self.failure = Some(Unrecorded::Wrappers);
            };
            start.store(range.start, Relaxed);
            end.store(range.end, Relaxed);
            BINDING_COUNT.store(count + 1, Release);
        }
        let spellings = Spelling::used_by(|name| object.defines(name));
        for (id, row) in (0..).zip(weft_apis::functions()).filter(|(id, _)| !session::skips(*id)) {
            for name in spellings.iter().flat_map(|spelling| spelling.symbols(row)) {
                // Fortran adds the error code, and a hidden length for each string.
                let make =
                    |slot: Slot| Slot { args: slot.args.max(6) + 3, wrapper: Wrapper::BINDING, ..slot };
                self.add(object, name, Kind::Binding, id, make);
            }
        }
    }
}

/// Wraps the runtimes that were loaded since the last scan, and tells the recorder.
pub fn scan() {
    announce(wrap_runtimes(false));
}

/// The same for every runtime, in a running program.
pub fn scan_all() {
    announce(with_objects_held(|| wrap_runtimes(true)));
}

/// Has the next scan of all objects treat the process as one with a runtime.
pub fn expect_callbacks() {
    EXPECTS_CALLBACKS.store(true, Relaxed);
}

/// Readies the process for a runtime that is about to call the library back.
pub fn prepare_for_callbacks() {
    if !has_runtime() {
        expect_callbacks();
        scan_all();
    }
}

/// What a scan has found.
#[derive(Clone, Copy)]
struct Found {
    runtime: bool,
    python: bool,
}

fn announce(found: Option<Found>) {
    let (Some(found), Some(settings)) = (found, session::settings()) else { return };
    if found.runtime || found.python || settings.pause {
        session::announce_code();
    }
    if found.runtime && settings.calls {
        thread::current();
    }
}

/// Runs `work` while no other thread can load or unload an object.
fn with_objects_held<T: Default>(mut work: impl FnMut() -> T) -> T {
    unsafe extern "C" fn call(_: *mut libc::dl_phdr_info, _: usize, work: *mut c_void) -> c_int {
        // SAFETY: it is the pointer that is passed below.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() };
        1
    }
    let mut result = T::default();
    let mut run: &mut dyn FnMut() = &mut || result = work();
    // SAFETY: `run` outlives the call. The loader holds its list's lock meanwhile, and that lock is recursive.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut run).cast()) };
    result
}

/// `None` if nothing was loaded.
fn wrap_runtimes(afresh: bool) -> Option<Found> {
    // The loader runs one scan at a time. Only a fork in the middle of one can leave this locked.
    let mut state = STATE.try_lock().ok()?;
    let (loads, before) = (loaded::changes().0, if afresh { 0 } else { state.loads });
    if loads == before {
        return None;
    }
    state.loads = loads;
    let settings = session::settings().unwrap_or_default();
    let mut wrapped = Wrapped::default();
    let mut found = afresh && EXPECTS_CALLBACKS.swap(false, Relaxed);
    let newest = loaded::newest(loads.wrapping_sub(before));
    for object in &newest {
        let defines = |name: &str| object.defines(name);
        // An executable calls its own copy of a runtime directly, so only uprobes see that.
        for api in Api::ALL.into_iter().filter(|api| api.is_defined_by(defines) && !object.path.is_empty()) {
            found = true;
            let forks = |row: &Function| {
                matches!(row.op, Op::OpenMp(OmpOp::Parallel | OmpOp::ForkCall | OmpOp::PushThreads))
            };
            if (settings.calls || plan::is_active()) && !session::skips_all(api) {
                let library = (api == Api::Mpi).then(|| Library::new(object)).flatten();
                let library = library.map(|it| &*Box::leak(Box::new(it)));
                state.mpi = library.or(state.mpi);
                wrapped.add_runtime(object, api, library, |row| settings.calls || forks(row));
                if api == Api::OpenMp && settings.calls {
                    state.patches.extend(openmp::pool::wrap(object));
                }
            }
        }
        // A group of gloo's is known only from its constructor, which a running program has called.
        let others =
            [Api::Nccl].into_iter().chain((gloo::CAN_WRAP && !settings.injected).then_some(Api::Gloo));
        for api in others.filter(|&api| session::records(api) && api.is_defined_by(defines)) {
            found = true;
            wrapped.add_runtime(object, api, None, |_| true);
        }
        for name in weft_gpu_bridge::cuda::cupti::CLAIMS.into_iter().filter(|_| session::records(Api::Cuda)) {
            wrapped.add(object, name.into(), Kind::CuptiClaim, BODY, |slot| Slot {
                wrapper: cuda::CLAIM,
                ..slot
            });
        }
        if settings.calls && weft_apis::is_fortran_binding(defines) {
            wrapped.add_bindings(object);
        }
        state.patches.extend(wrapped.apply(object));
    }
    // The program's call is recorded where it enters an interposer. One that came before MPI could outlive it,
    // so that counts as part of the program.
    if let Some(library) = state.mpi.filter(|_| settings.calls) {
        for object in newest.iter().filter(|it| it.is_mpi_interposer()) {
            wrapped.add_runtime(object, Api::Mpi, Some(library), |_| true);
            wrapped.add_bindings(object);
            state.patches.extend(wrapped.apply(object));
        }
    }
    let objects = if found || !wrapped.thunks.is_empty() { loaded::all() } else { Vec::new() };
    if found && session::settings().is_some() {
        HAS_RUNTIME.store(true, Relaxed);
        for object in objects.iter().filter(|object| object.defines("gnu_get_libc_version")) {
            wrapped.add(object, "prctl".into(), Kind::Prctl, BODY, |slot| Slot {
                wrapper: Wrapper::SANDBOX,
                ..slot
            });
            wrapped.add(object, "syscall".into(), Kind::Syscall, BODY, |slot| Slot {
                wrapper: Wrapper::SANDBOX,
                ..slot
            });
            state.patches.extend(wrapped.apply(object));
        }
    }
    if !wrapped.thunks.is_empty() {
        for object in importers(&objects) {
            patch::apply(object, object.rebindings(&wrapped.thunks));
        }
    }
    wrapped.failure.into_iter().for_each(|reason| mapping::report(reason, 0));
    Some(Found { runtime: found, python: newest.iter().any(python::find_in) })
}

/// The objects that may call a wrapped function.
fn importers(objects: &[Object]) -> impl Iterator<Item = &Object> {
    let prefixes = || Api::EVERY.into_iter().flat_map(|api| api.descriptor().imports).chain(SANDBOX_IMPORTS);
    let wanted = move |name: &[u8]| prefixes().any(|prefix| name.starts_with(prefix.as_bytes()));
    let is_own_caller = |object: &Object| Api::Gloo.is_defined_by(|name| object.defines(name));
    objects.iter().filter(move |object| {
        !object.range().contains(&(arch::thunk(0) as u64))
            && (object.path.is_empty() || object.may_import(wanted) || is_own_caller(object))
    })
}

/// The writes that replace each value in `object`'s slots for which `replacement` has another.
fn replacements(object: &Object, replacement: impl Fn(usize) -> Option<usize>) -> Vec<(usize, usize)> {
    let mut writes = Vec::new();
    object.each_binding(|place, _| {
        // SAFETY: the loader has written a pointer there.
        let bound = unsafe { (place as *const usize).read_unaligned() };
        writes.extend(replacement(bound).filter(|_| place.is_multiple_of(8)).map(|new| (place, new)));
    });
    writes
}

/// Points the slots that hold one of the `count` trampolines from `first` on at their functions again.
///
/// # Safety
/// The trampolines are readable.
pub unsafe fn remove_trampolines(first: usize, count: usize) -> Vec<Patch> {
    let behind = |bound: usize| {
        let offset = bound.wrapping_sub(first);
        let is_trampoline = offset.is_multiple_of(TRAMPOLINE_BYTES) && offset / TRAMPOLINE_BYTES < count;
        // SAFETY: the caller's contract.
        is_trampoline.then(|| unsafe { ((bound + TRAMPOLINE_TARGET) as *const usize).read_unaligned() })
    };
    with_objects_held(|| {
        importers(&loaded::all())
            .flat_map(|object| patch::apply(object, replacements(object, behind)))
            .collect()
    })
}

/// What a slot that was `restored` to `function` leads to by now.
pub fn now_bound(restored: &[Patch], function: usize) -> usize {
    let read = || {
        let objects = loaded::all();
        let is_loaded = |place| objects.iter().any(|object| object.protection(place, 1).is_some());
        let slot = restored.iter().find(|patch| patch.new == function && is_loaded(patch.place))?;
        // SAFETY: the place is in a segment of a loaded object.
        Some(unsafe { (slot.place as *const usize).read_volatile() })
    };
    with_objects_held(read).unwrap_or(function)
}

/// Puts back every symbol and slot. Addresses that the program has copied keep working.
pub fn undo() {
    with_objects_held(unwrap_runtimes);
}

fn unwrap_runtimes() {
    let Ok(mut state) = STATE.try_lock() else { return };
    let patches = std::mem::take(&mut state.patches);
    state.loads = 0;
    if patches.is_empty() {
        return;
    }
    for object in &loaded::all() {
        let own = patches.iter().filter(|patch| object.protection(patch.place, 1).is_some());
        // SAFETY: the place is in a segment of a loaded object.
        let unchanged =
            own.filter(|patch| unsafe { (patch.place as *const usize).read_volatile() } == patch.new);
        let mut writes: Vec<_> = unchanged.map(|patch| (patch.place, patch.old)).collect();
        writes.extend(replacements(object, slot::real_behind));
        patch::apply(object, writes);
    }
}

//! Decides whether a process can safely load the library, and finds the places for that in its memory.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;

use rustc_hash::FxHashSet;
use weft_apis::cuda::CudaOp;
use weft_apis::{OmpOp, Op};
use weft_decode::Code;
use weft_decode::Module;
use weft_symbols::maps::Mapping;

use super::image::{Image, Memory};
use super::trampolines::{Field, Plan};
use super::{Refusal, arch};
use crate::modules::code_mappings;
use crate::procfs;
use crate::table::Process;

/// The functions at whose entry a thread holds no lock of the loader or the allocator. An allocator may
/// itself be built on OpenMP's locks, or on CUDA's memory.
static SAFE_POINTS: LazyLock<FxHashSet<String>> = LazyLock::new(|| {
    let rows = weft_apis::functions().iter();
    let is_safe = |op| match op {
        Op::OpenMp(OmpOp::Acquire(_) | OmpOp::Release(_) | OmpOp::TryLock) | Op::Gloo(_) | Op::Nccl => false,
        Op::Cuda(op) => matches!(op, CudaOp::Launch | CudaOp::Graph),
        _ => true,
    };
    rows.filter(|row| is_safe(row.op))
        .flat_map(|row| row.symbols().into_iter().chain(row.fortran_symbols()))
        .collect()
});

struct Object<'a> {
    module: &'a Module,
    bias: u64,
    image: Image<'a>,
}

impl Object<'_> {
    fn function(&self, name: &str) -> Option<u64> {
        let symbol = self.module.elf.dynamic_symbols().find(|it| it.function && it.name == name)?;
        Some(self.bias.wrapping_add(symbol.address))
    }
}

/// The user that `pid` opens files as.
pub fn user_of(pid: u32) -> Option<u32> {
    procfs::status(pid, pid, "Uid")?.split_whitespace().nth(3)?.parse().ok()
}

fn is_same_file(one: impl AsRef<Path>, other: impl AsRef<Path>) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(one.as_ref()).is_some_and(|one| Some(one) == identity(other.as_ref()))
}

/// Fails unless `pid` finds the same file at `path` as the recorder does.
pub fn check_view(pid: u32, path: &Path) -> Result<(), Refusal> {
    match is_same_file(format!("/proc/{pid}/root{}", path.display()), path) {
        true => Ok(()),
        false => Err(Refusal::Hidden(path.into())),
    }
}

/// Fails if a filter could kill `pid` for the loader's system calls. That of a container which holds the
/// recorder too has let it make the same ones.
pub fn check_seccomp(pid: u32) -> Result<(), Refusal> {
    let own = std::process::id();
    let filters = |pid, tid| procfs::status(pid, tid, "Seccomp_filters").filter(|count| count != "0");
    let shares = |kind| is_same_file(format!("/proc/{pid}/ns/{kind}"), format!("/proc/self/ns/{kind}"));
    let common = filters(own, own).filter(|_| shares("pid") && shares("mnt"));
    let is_confined = |tid| {
        procfs::status(pid, tid, "Seccomp").is_some_and(|mode| mode != "0")
            && (common.is_none() || filters(pid, tid) != common)
    };
    if procfs::tids(pid).into_iter().any(is_confined) { Err(Refusal::Seccomp) } else { Ok(()) }
}

/// Plans the injection. The plan holds for as long as the mappings that come with it do.
pub fn plan(process: &Process, code: &Code) -> Result<(Plan, Vec<Mapping>), Refusal> {
    let pid = process.about.pid;
    arch::stub().ok_or(Refusal::Processor)?;
    if process.loaded.iter().any(|loaded| code.module(loaded.module).has_static_runtime()) {
        return Err(Refusal::Static);
    }
    check_seccomp(pid)?;
    let memory = Memory::open(pid)?;
    let object = |index| {
        let (module, bias) = (&**code.module(index), process.calls.sites.space.bias(index)?);
        let image = Image::read(&memory, bias.wrapping_add(module.elf.address_at(0)?), bias)?;
        Some(Object { module, bias, image })
    };
    let objects: Vec<_> = process.loaded.iter().filter_map(|loaded| object(loaded.module)).collect();
    let only = |wanted: &dyn Fn(&Object) -> bool| {
        let mut found = objects.iter().filter(|object| wanted(object));
        found.next().filter(|_| found.next().is_none())
    };
    let named = |name: &str| only(&|object| object.image.soname().is_some_and(|own| own == name));
    let libc = only(&|object| object.module.elf.exports("gnu_get_libc_version")).ok_or(Refusal::Libc)?;
    // Before glibc 2.34 the loader's functions are in libdl, and a program without that has only libc's own.
    let find = |names: &[&str]| {
        let holders = || [Some(libc), named("libdl.so.2")].into_iter().flatten();
        names.iter().find_map(|name| holders().find_map(|object| object.function(name))).ok_or(Refusal::Libc)
    };
    let functions = vec![
        (Field::ErrnoLocation, find(&["__errno_location"])?),
        (Field::ClockGettime, find(&["clock_gettime"])?),
        (Field::Dlopen, find(&["dlopen", "__libc_dlopen_mode"])?),
        (Field::Dlsym, find(&["dlsym", "__libc_dlsym"])?),
        (Field::Dlerror, find(&["dlerror"]).unwrap_or(0)),
    ];

    // Only what came with the program is never unloaded. The loader allocates from the end of its own data,
    // and the program's heap may begin at the end of the program's.
    let program = objects.first().filter(|object| object.module.elf.is_executable());
    let needed = program.into_iter().chain([libc]).flat_map(|object| object.image.needed());
    let libraries: Vec<_> = needed.filter_map(|name| named(&name)).chain([libc]).collect();
    let longest = |objects: &mut dyn Iterator<Item = &Object>, flag| {
        let slack = objects.filter_map(|object| object.image.slack(flag));
        slack.max_by_key(|slack| slack.end - slack.start).ok_or(Refusal::NoRoom)
    };
    let code_room = longest(&mut libraries.iter().copied().chain(program), libc::PF_X)?;
    let data =
        longest(&mut libraries.iter().copied().filter(|it| !it.module.elf.exports("_r_debug")), libc::PF_W)?;

    let is_safe = |name: &str| SAFE_POINTS.contains(name);
    let callers =
        objects.iter().filter(|it| it.module.part_of.is_none() && it.module.elf.imports().any(is_safe));
    let slots: Vec<_> = callers.flat_map(|object| object.image.slots(is_safe)).collect();
    if slots.is_empty() {
        return Err(Refusal::NoSafePoint);
    }
    let mappings = process.loaded.iter().map(|loaded| loaded.mapping.clone()).collect();
    Ok((Plan { memory, code: code_room, data, functions, slots }, mappings))
}

/// Fails unless `pid` still has all of `mappings`.
pub fn check_mappings(pid: u32, mappings: &[Mapping]) -> Result<(), Refusal> {
    let present: FxHashSet<_> = code_mappings(pid).iter().map(|it| (it.start, it.inode)).collect();
    if mappings.iter().all(|it| present.contains(&(it.start, it.inode))) {
        Ok(())
    } else {
        Err(Refusal::Changed)
    }
}

//! Which functions of a module to probe, in groups that can be removed apart.

use std::fs::File;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use weft_apis::{Abi, Api, BODY, Function, MpiOp, OmpOp, Op};
use weft_symbols::Elf;
use weft_wire::layout::*;

use super::instructions;
use weft_decode::Module;
use weft_decode::ModuleIndex;

/// What a set of probes is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Group {
    /// Rare calls that the others cannot be understood without.
    Structure,
    /// Communication, regions and device commands.
    Main,
    /// Calls that do little, and may come often.
    Minor,
    /// Polls.
    Poll,
    /// The user's own functions.
    User,
}

impl Group {
    fn of(row: &Function) -> Self {
        match row.op {
            _ if row.is_poll() => Self::Poll,
            _ if row.is_structural() => Self::Structure,
            Op::Mpi(MpiOp::Plain | MpiOp::Rank | MpiOp::Size) => Self::Minor,
            Op::OpenMp(OmpOp::Share | OmpOp::Acquire(_) | OmpOp::Release(_)) => Self::Minor,
            _ => Self::Main,
        }
    }
}

/// The probes that the budget keeps or removes together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Class {
    /// None for the user's own functions.
    pub api: Option<Api>,
    pub group: Group,
}

impl Class {
    /// The class of the function that raw records call `function`.
    pub fn of(function: u16) -> Self {
        match weft_apis::functions().get(usize::from(function)) {
            Some(row) => Self { api: Some(row.api()), group: Group::of(row) },
            None if function == super::cost::UNUSED_FUNCTION => Self { api: None, group: Group::Structure },
            None => Self { api: None, group: Group::User },
        }
    }

    /// What reports call it.
    pub fn name(self) -> String {
        let kind = match (self.api, self.group) {
            (_, Group::Poll) => "polls",
            (Some(Api::Mpi), Group::Minor) => "queries",
            (_, Group::Minor) => "locks and work sharing",
            _ => "calls",
        };
        format!("{} {kind}", self.api.map_or("--function", Api::name))
    }
}

/// A function to probe.
#[derive(Clone, Copy)]
pub struct Probed {
    pub id: u16,
    pub address: u64,
    /// 0 if no symbol says.
    size: u64,
    flags: u64,
}

/// Functions of one module and one group.
#[derive(Clone)]
pub struct Request {
    pub module: ModuleIndex,
    pub elf: Arc<Elf>,
    pub file: Arc<File>,
    pub abi: Abi,
    pub class: Class,
    pub functions: Vec<Probed>,
}

impl Request {
    fn cookie(&self, function: &Probed) -> u64 {
        u64::from(function.id) | (self.abi as u64) << COOKIE_ABI_SHIFT | function.flags
    }

    fn has_exit(function: &&Probed) -> bool {
        function.flags & COOKIE_BINDING == 0
    }

    /// The file offset and cookie of each entry.
    pub fn entries(&self, with_bindings: bool) -> Vec<(usize, u64)> {
        let site = |function: &Probed| {
            let skipped = instructions::landing_pad(&self.elf, function.address);
            Some((
                self.elf.file_offset(function.address + skipped)? as usize,
                self.cookie(function) | skipped << COOKIE_SKIP_SHIFT,
            ))
        };
        self.functions
            .iter()
            .filter(|function| with_bindings || Self::has_exit(function))
            .filter_map(site)
            .collect()
    }

    /// The file offset and cookie of each instruction that may leave one of the functions.
    pub fn exits(&self) -> Vec<(usize, u64)> {
        let sites = self.functions.iter().filter(Self::has_exit).flat_map(|function| {
            instructions::exits(&self.elf, function.address, function.size).into_iter().filter_map(
                |(address, is_jump)| {
                    let cookie =
                        self.cookie(function) | COOKIE_AT_RET | if is_jump { COOKIE_TAIL_CALL } else { 0 };
                    Some((self.elf.file_offset(address)? as usize, cookie))
                },
            )
        });
        sites.collect()
    }
}

/// The probes of a runtime, its bindings, an interposer or a driver: all of them, or those that the program `imports`.
pub fn for_runtime(
    index: ModuleIndex,
    module: &Module,
    abi: Abi,
    imports: Option<&FxHashSet<&str>>,
) -> Vec<Request> {
    let Some(file) = module.file().and_then(|file| file.try_clone().ok()).map(Arc::new) else {
        return Vec::new();
    };
    let mut requests: Vec<Request> = Vec::new();
    for entry in module.entries() {
        let row = &weft_apis::functions()[usize::from(entry.function)];
        let is_called = |imports: &FxHashSet<&str>| {
            row.symbols().iter().chain(&row.fortran_symbols()).any(|name| imports.contains(&**name))
        };
        if !imports.is_none_or(is_called) {
            continue;
        }
        let fragile = if row.op == Op::Mpi(MpiOp::ErrorHandler) { COOKIE_MAKES_FRAGILE } else { 0 };
        let is_in_front = module.is_interposer || module.apis.contains(&Api::OpenCl);
        let passes_on = if is_in_front { COOKIE_PASSES_ON } else { 0 };
        let flags = fragile | passes_on | if entry.is_binding { COOKIE_BINDING } else { 0 };
        let (class, function) = (
            Class::of(entry.function),
            Probed { id: entry.function, address: entry.address, size: entry.size, flags },
        );
        match requests.iter_mut().find(|request| request.class == class) {
            Some(request) => request.functions.push(function),
            None => requests.push(Request {
                module: index,
                elf: module.elf.clone(),
                file: file.clone(),
                abi,
                class,
                functions: vec![function],
            }),
        }
    }
    requests.sort_by_key(|request| request.class.group as u8);
    requests
}

/// The probes of outlined functions or the user's own, each as its id, address and size.
pub fn for_functions(
    index: ModuleIndex,
    module: &Module,
    file: Arc<File>,
    functions: impl Iterator<Item = (u16, u64, u64)>,
) -> Request {
    let probed =
        |(id, address, size)| Probed { id, address, size, flags: if id == BODY { COOKIE_BODY } else { 0 } };
    let mut functions: Vec<_> = functions.map(probed).collect();
    functions.sort_by_key(|function| function.address);
    functions.dedup_by_key(|function| function.address);
    let class = Class::of(functions.first().map_or(BODY, |function| function.id));
    Request { module: index, elf: module.elf.clone(), file, abi: Abi::Unknown, class, functions }
}

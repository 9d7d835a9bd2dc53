//! Where a process's calls come from.

use std::borrow::Cow;

use rustc_hash::FxHashMap;
use weft_apis::{Api, OmpOp, Op};
use weft_proto::{FrameId, StackId};
use weft_symbols::{AddressSpace, Registers};
use weft_wire::raw::{self, CALL_PUSHES, Record};

use crate::code::{Code, ModuleIndex, NativePath};
use crate::output::Output;
use crate::python::PythonStack;

/// Recursion and `alloca` make stack depths without end.
const MAX_SITES: usize = 1 << 16;
/// How far into a function its probe's breakpoint ends, at most.
const PROBE_END: u64 = 5;

/// A return address at one stack depth.
#[derive(Clone, Copy, Default)]
pub struct Site {
    pub frame: FrameId,
    pub stack: StackId,
    /// The API whose runtime it is in.
    pub inside: Option<Api>,
    pub in_binding: bool,
    pub in_wrapper: bool,
}

impl Site {
    /// For a call whose return address is not its own.
    pub fn without_frame(self) -> Self {
        Self { stack: self.stack, ..Self::default() }
    }
}

/// A process's code.
#[derive(Clone, Default)]
pub struct Sites {
    /// Where its modules are mapped.
    pub space: AddressSpace,
    /// The process's modules, the program first.
    pub modules: Vec<ModuleIndex>,
    known: FxHashMap<(u64, u64), Site>,
    /// The sites' paths, where Python frames may have to be merged with them.
    native_paths: FxHashMap<StackId, NativePath>,
}

impl Sites {
    /// New code is mapped, perhaps where other code was.
    pub fn forget_range(&mut self, range: std::ops::Range<u64>) {
        self.known.retain(|(address, _), _| !range.contains(address));
    }

    /// The site of a call that was entered with this return address and stack pointer.
    #[inline(always)]
    pub(super) fn find(&mut self, code: &mut Code, out: &mut Output, return_address: u64, sp: u64) -> Site {
        match self.known.get(&(return_address, sp)) {
            Some(site) => *site,
            None => self.add(code, out, return_address, sp, None),
        }
    }

    #[cold]
    fn add(
        &mut self,
        code: &mut Code,
        out: &mut Output,
        return_address: u64,
        sp: u64,
        path: Option<StackId>,
    ) -> Site {
        let address = return_address.wrapping_sub(1);
        let mut site = Site::default();
        if let Some((index, place)) = self.space.locate(address) {
            let module = code.module(index);
            let entry = module.has_static_runtime().then(|| module.entry_at(place)).flatten();
            site.inside = module
                .part_of
                .or(entry.map(|entry| weft_apis::functions()[usize::from(entry.function)].api()));
            site.in_binding =
                entry.map_or(module.is_binding && module.part_of.is_some(), |entry| entry.is_binding);
            site.in_binding |= module.is_interposer;
            site.in_wrapper = module.is_inline_library;
            site.frame = code.frame(out, &self.space, address);
        }
        site.stack = path
            .unwrap_or_else(|| code.orphan(out, if site.in_wrapper { FrameId::NONE } else { site.frame }));
        if self.known.len() < MAX_SITES {
            self.known.insert((return_address, sp), site);
        }
        site
    }

    /// Unwinds a `STACK` record, after putting back the `returns` that probes have replaced.
    pub fn unwind(
        &mut self,
        code: &mut Code,
        record: &Record,
        at_return: bool,
        returns: impl Iterator<Item = (u64, u64)>,
    ) -> NativePath {
        let mut registers =
            Registers { ip: record.word(0), sp: record.word(1), fp: record.word(2), lr: record.word(3) };
        let bytes = raw::as_bytes(record.rest(6));
        let mut bytes = Cow::from(&bytes[..bytes.len().min(record.word(5) as usize)]);
        for (place, address) in returns.filter(|_| CALL_PUSHES > 0) {
            // A tail call from a probed function returns to the probe.
            if at_return
                && place.wrapping_add(CALL_PUSHES) == registers.sp
                && self.space.locate(record.word(0)).is_none()
            {
                registers.ip = address;
            }
            let offset = place.wrapping_sub(registers.sp) as usize;
            if let Some(slot) = bytes.to_mut().get_mut(offset..).and_then(<[u8]>::first_chunk_mut) {
                *slot = address.to_ne_bytes();
            }
        }
        code.unwind(&mut self.space, registers, at_return, &bytes)
    }

    /// Keeps the path in a `STACK` record for the calls from its site and depth.
    pub fn learn_path(
        &mut self,
        code: &mut Code,
        out: &mut Output,
        record: &Record,
        returns: impl Iterator<Item = (u64, u64)>,
    ) -> StackId {
        let native = self.unwind(code, record, true, returns);
        let path = code.path(out, &native, &PythonStack::default());
        if self.native_paths.len() < MAX_SITES
            && self.modules.iter().any(|&it| code.module(it).interpreter.is_some())
        {
            self.native_paths.insert(path, native);
        }
        self.add(code, out, record.word(0), record.word(1).wrapping_sub(CALL_PUSHES), Some(path));
        path
    }

    /// The path of a call from `site` with the `python` frames.
    pub(super) fn merge(
        &self,
        code: &mut Code,
        out: &mut Output,
        site: Site,
        python: &PythonStack,
    ) -> StackId {
        match self.native_paths.get(&site.stack) {
            Some(native) => code.path(out, native, python),
            None => {
                let callers = code.path(out, &NativePath::default(), python);
                if site.frame.is_some() { code.child(out, callers, site.frame) } else { callers }
            }
        }
    }

    /// The traced function that the last unwound stack is in, and its caller. A parallel region is no such call.
    pub fn call_on_last_stack(&self, code: &mut Code, out: &mut Output) -> Option<(u16, FrameId)> {
        let mut found = None;
        for (depth, address) in code.unwound.clone().into_iter().enumerate() {
            let (index, place) = self.space.locate(address)?;
            let module = code.module(index);
            // A thread that is at a function's probe has yet to record that call.
            let entry = module.entry_at(place).filter(|entry| depth > 0 || place - entry.address > PROBE_END);
            let entry = entry.map(|entry| entry.function);
            let is_region = |function: u16| {
                matches!(
                    weft_apis::functions()[usize::from(function)].op,
                    Op::OpenMp(OmpOp::Parallel | OmpOp::ForkCall)
                )
            };
            match (entry, found) {
                (Some(function), _) if is_region(function) => return None,
                (Some(function), _) => found = Some(function),
                (None, Some(function)) if module.part_of.is_none() => {
                    return Some((function, code.frame(out, &self.space, address)));
                }
                _ => {}
            }
        }
        found.map(|function| (function, FrameId::NONE))
    }

    /// Whether the last unwound stack has a frame in a runtime of `api`.
    pub fn last_stack_touches(&self, code: &Code, api: Option<Api>) -> bool {
        let mut places = code.unwound.iter().filter_map(|&address| self.space.locate(address));
        places.any(|(index, place)| {
            code.module(index).part_of == api || code.module(index).entry_at(place).is_some()
        })
    }
}

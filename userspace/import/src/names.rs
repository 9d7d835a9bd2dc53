//! Numbers the names in the profiles, and defines the functions, frames and groups that they stand for.

use std::hash::BuildHasher;
use std::rc::Rc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use weft_apis::cuda::CudaOp;
use weft_apis::ranges;
use weft_decode::Output;
use weft_proto::schema::{self, RankRun};
use weft_proto::{Api, CommId, FrameId, FunctionId, ModuleId, Role, StackId};

use crate::error::Fault;
use crate::items::Layer;

const MAX_BYTES: usize = 256 << 20;
/// What a name takes besides its text.
const OVERHEAD_BYTES: usize = 128;
/// Past this many nodes, a new path is its innermost frame alone.
const MAX_STACKS: usize = 1 << 20;

/// The profiler gives paths from Python's own folders, so these are told by name: packages that compute or communicate
/// for their callers, and the standard library's usual modules.
const LIBRARIES: &str = "torch numpy triton abc asyncio collections concurrent contextlib copy copyreg dataclasses enum \
    functools importlib inspect json logging multiprocessing os pathlib pickle queue random re runpy selectors signal \
    socket threading traceback typing warnings weakref";

/// The file, first line and function in a name such as `train.py(12): step`, if that is the user's own.
pub fn python_function(name: &str) -> Option<(&str, u32, &str)> {
    let (place, function) = name.split_once("): ")?;
    let (file, line) = place.rsplit_once('(')?;
    let package = file.rsplit("-packages/").next()?.split(['/', '.']).next()?;
    let is_standard = file.starts_with('<') || file.contains("/lib/python3.") && !file.contains("-packages/");
    (!is_standard && !LIBRARIES.split(' ').any(|it| it == package)).then_some((
        file,
        line.parse().ok()?,
        function,
    ))
}

#[derive(Default)]
pub struct Names {
    texts: Vec<Rc<str>>,
    numbers: FxHashMap<Rc<str>, u32>,
    ranges: FxHashSet<u32>,
    bytes: usize,
}

impl Names {
    pub fn number(&mut self, text: &str) -> Result<u32, Fault> {
        if let Some(&number) = self.numbers.get(text) {
            return Ok(number);
        }
        self.bytes += text.len() + OVERHEAD_BYTES;
        if self.bytes > MAX_BYTES {
            return Err(Fault::Oversized("its different names take over 256 MiB"));
        }
        let (text, number) = (Rc::<str>::from(text), self.texts.len() as u32);
        self.texts.push(text.clone());
        Ok(*self.numbers.entry(text).or_insert(number))
    }

    /// The same for a range, of which there may be only so many.
    pub fn range(&mut self, text: &str) -> Result<u32, Fault> {
        let known = |names: &Self, text: &str| {
            names.numbers.get(text).copied().filter(|it| names.ranges.contains(it))
        };
        let text = ranges::trimmed(text);
        if let Some(number) = known(self, text) {
            return Ok(number);
        }
        let text = ranges::generalised(text, self.ranges.len());
        let has_room = self.ranges.len() < ranges::MAX_NAMES || known(self, &text).is_some();
        let number = self.number(if has_room { &text } else { ranges::OTHERS })?;
        self.ranges.insert(number);
        Ok(number)
    }
}

/// What the trace calls a slice.
#[derive(Clone, Copy)]
pub struct Callee {
    pub function: FunctionId,
    /// What it is on the paths of those inside it. A call has none.
    pub frame: FrameId,
    pub op: CudaOp,
}

/// The definitions that all ranks share.
pub struct Catalogue<'a> {
    names: &'a Names,
    callees: FxHashMap<(Layer, u32), Callee>,
    modules: FxHashMap<&'a str, ModuleId>,
    stacks: FxHashMap<(StackId, FrameId), StackId>,
    groups: FxHashMap<u64, CommId>,
    pids: FxHashSet<u32>,
}

impl<'a> Catalogue<'a> {
    pub fn new(names: &'a Names) -> Self {
        let (callees, modules, stacks, groups, pids) = Default::default();
        Self { names, callees, modules, stacks, groups, pids }
    }

    pub fn text(&self, name: u32) -> &'a str {
        &self.names.texts[name as usize]
    }

    /// `pid`, or the next that no other rank has: they may have run on several hosts.
    pub fn unique_pid(&mut self, pid: u32) -> u32 {
        (pid.max(1)..).find(|pid| self.pids.insert(*pid)).unwrap_or(pid)
    }

    fn frame(
        &mut self,
        out: &mut Output,
        module: &'a str,
        address: u64,
        location: schema::Location,
    ) -> FrameId {
        let define = || out.define(|id| schema::Module { id, path: module.into(), ..Default::default() });
        let module = self.modules.entry(module).or_insert_with(define).0;
        out.define(|id| schema::Frame { id, module, address, locations: vec![location] })
    }

    pub fn callee(&mut self, out: &mut Output, layer: Layer, name: u32) -> Callee {
        if let Some(&known) = self.callees.get(&(layer, name)) {
            return known;
        }
        let (text, op) = (self.text(name), CudaOp::Other);
        let callee = match (layer, python_function(text)) {
            (Layer::Call, _) => {
                let (api, op) =
                    (if text.starts_with("hip") { Api::Hip } else { Api::Cuda }, CudaOp::of(text));
                Callee {
                    function: out.named_function(api, text, weft_decode::cuda::role(op)),
                    frame: FrameId::NONE,
                    op,
                }
            }
            (Layer::Python, Some((file, line, function))) => {
                let address = schema::Frame::PYTHON | u64::from(name) << 32 | u64::from(line);
                let location = schema::Location { function: function.into(), file: file.into(), line };
                let frame = self.frame(out, file, address, location);
                Callee { function: out.named_function(Api::User, function, Role::Other), frame, op }
            }
            _ => {
                let location = schema::Location { function: text.into(), ..Default::default() };
                let frame = self.frame(out, "[PyTorch]", name.into(), location);
                let api = if layer == Layer::Range { Api::Range } else { Api::Operator };
                Callee { function: out.named_function(api, text, Role::Other), frame, op }
            }
        };
        *self.callees.entry((layer, name)).or_insert(callee)
    }

    /// The path of `frame` called from `parent`.
    pub fn child(&mut self, out: &mut Output, parent: StackId, frame: FrameId) -> StackId {
        let is_full = self.stacks.len() >= MAX_STACKS && !self.stacks.contains_key(&(parent, frame));
        let parent = if is_full { StackId::NONE } else { parent };
        let define = || out.define(|id| schema::Stack { id, parent: parent.0, frame: frame.0 });
        *self.stacks.entry((parent, frame)).or_insert_with(define)
    }

    /// The process group `name`, which has these `ranks` unless they are not known.
    pub fn group(&mut self, out: &mut Output, name: &str, ranks: &[u32]) -> CommId {
        let key = FxBuildHasher.hash_one((name, ranks));
        let (name, members) = (format!("process group {name}"), RankRun::pack(ranks));
        let define =
            || out.define(|id| schema::Communicator { id, key, members, name, ..Default::default() });
        *self.groups.entry(key).or_insert_with(define)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_users_python_functions_are_kept() {
        assert_eq!(python_function("src/data (1).py(12): load"), Some(("src/data (1).py", 12, "load")));
        assert!(python_function("/env/lib/python3.12/site-packages/vllm/worker.py(3): run").is_some());
        for name in [
            "torch/nn/modules/module.py(1747): _call_impl",
            "threading.py(1032): _bootstrap",
            "/usr/lib/python3.11/heapq.py(5): merge",
            "<frozen os>(709): __getitem__",
            "<built-in method item of Tensor object at 0x7f>",
            "nn.Module: Linear_0",
        ] {
            assert_eq!(python_function(name), None, "{name}");
        }
    }
}

//! The modules, code addresses and call paths of all processes, each defined once.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use weft_proto::{FrameId, ModuleId, ProcessId, StackId, schema};
use weft_symbols::{AddressSpace, Elf, Registers, UnwindCache};

use crate::interpreter::{self, Merged, Role};
use crate::module::Module;
use crate::output::{self, Output};
use crate::python::PythonStack;

/// Past this many nodes the call tree stops growing, and new paths keep only their innermost frame.
const MAX_STACKS: usize = 1 << 20;
/// A program can make up new Python code without end.
const MAX_PYTHON_FILES: usize = 1 << 14;
const MAX_PYTHON_FRAMES: usize = 1 << 17;

/// A module's index in [`Code`].
pub type ModuleIndex = u32;

/// A module, and an address in its file.
type Place = (ModuleIndex, u64);

/// All the code that one process has generated.
struct Generated {
    /// Tells it from that of all other processes.
    identity: Vec<u8>,
    id: ModuleId,
    frames: Vec<schema::Frame>,
}

/// A call path as it was unwound.
#[derive(Clone, Default)]
pub struct NativePath {
    /// Innermost first.
    places: Vec<Place>,
    /// It reaches its thread's start.
    is_whole: bool,
}

impl NativePath {
    /// Moves its innermost address into its instruction, so that this is not taken for a timer's, which lands after one.
    pub(crate) fn blame_own_instruction(&mut self) {
        self.places.iter_mut().take(1).for_each(|(_, address)| *address = address.wrapping_add(1));
    }
}

/// The code of all processes.
#[derive(Default)]
pub struct Code {
    /// Each with its id in the file, once something there refers to it.
    modules: FxHashMap<ModuleIndex, (Arc<Module>, ModuleId)>,
    next_module: ModuleIndex,
    frames: FxHashMap<Place, FrameId>,
    stacks: FxHashMap<(StackId, FrameId), StackId>,
    /// Each Python file is a module, whose addresses are a hash of a function's name and first line, and a line.
    python_files: FxHashMap<String, ModuleId>,
    python_frames: FxHashMap<(ModuleId, u64), FrameId>,
    /// Frames that have no symbols yet.
    pub unnamed: Vec<(schema::Frame, Arc<Elf>)>,
    /// Frames at which a timer has first sampled a thread since they were last taken, and all such frames.
    pub newly_sampled: Vec<(schema::Frame, Arc<Elf>)>,
    sampled: FxHashSet<Place>,
    /// Python files that have been seen since they were last taken.
    pub new_python_files: Vec<String>,
    generated: FxHashMap<ModuleIndex, Generated>,
    cache: UnwindCache,
    /// The addresses of the last stack that was unwound, innermost first.
    pub unwound: Vec<u64>,
}

impl Code {
    /// A module that has been added, and not removed.
    pub fn module(&self, index: ModuleIndex) -> &Arc<Module> {
        &self.modules[&index].0
    }

    /// Adds a module.
    pub fn add(&mut self, module: Module) -> ModuleIndex {
        self.next_module += 1;
        self.modules.insert(self.next_module, (Arc::new(module), ModuleId::NONE));
        self.next_module
    }

    /// Adds the module of one process's generated code, which no other has the `identity` of.
    pub fn add_generated(&mut self, identity: Vec<u8>) -> ModuleIndex {
        self.next_module += 1;
        self.generated
            .insert(self.next_module, Generated { identity, id: ModuleId::NONE, frames: Vec::new() });
        self.next_module
    }

    /// The frames in such a module, oldest first.
    pub fn generated_frames(&self, index: ModuleIndex) -> &[schema::Frame] {
        self.generated.get(&index).map_or(&[], |it| &it.frames)
    }

    /// Forgets such a module, and returns its frames.
    pub fn remove_generated(&mut self, index: ModuleIndex) -> Vec<schema::Frame> {
        let frames = self.generated.remove(&index).map(|it| it.frames).unwrap_or_default();
        if !frames.is_empty() {
            self.remove(&FxHashSet::from_iter([index]));
        }
        frames
    }

    /// Forgets modules that no process has any more, with their frames and the paths through those.
    pub fn remove(&mut self, gone: &FxHashSet<ModuleIndex>) {
        self.modules.retain(|index, _| !gone.contains(index));
        self.sampled.retain(|(index, _)| !gone.contains(index));
        let frames = self.frames.extract_if(|(index, _), _| gone.contains(index));
        let frames: FxHashSet<_> = frames.map(|(_, frame)| frame).collect();
        let mut stacks: FxHashSet<_> =
            self.stacks.extract_if(|(_, frame), _| frames.contains(frame)).map(|(_, stack)| stack).collect();
        while !stacks.is_empty() {
            stacks =
                self.stacks.extract_if(|(parent, _), _| stacks.contains(parent)).map(|(_, it)| it).collect();
        }
    }

    /// The module's id in the file.
    pub fn module_id(&mut self, out: &mut Output, index: ModuleIndex) -> ModuleId {
        let Some((module, id)) = self.modules.get_mut(&index) else { return ModuleId::NONE };
        if !id.is_some() {
            *id = out.define(|id| schema::Module {
                id,
                path: module.elf.path().into(),
                build_id: module.elf.build_id().into(),
                runtime: module.part_of.map_or(weft_proto::Api::Unknown, output::api).into(),
                defines_api: module.part_of.is_some() && !module.apis.is_empty(),
            });
        }
        *id
    }

    /// The frame at `address` in a process.
    pub fn frame(&mut self, out: &mut Output, space: &AddressSpace, address: u64) -> FrameId {
        space.locate(address).map_or(FrameId::NONE, |place| self.frame_at(out, place))
    }

    fn frame_at(&mut self, out: &mut Output, (index, address): Place) -> FrameId {
        if let Some(&id) = self.frames.get(&(index, address)) {
            return id;
        }
        let mut frame =
            schema::Frame { id: 0, module: self.module_id(out, index).0, address, locations: Vec::new() };
        if let Some(generated) = self.generated.get_mut(&index) {
            if !generated.id.is_some() {
                let (path, build_id) = (schema::Module::GENERATED.into(), generated.identity.clone());
                generated.id = out.define(|id| schema::Module { id, path, build_id, ..Default::default() });
            }
            (frame.id, frame.module) = (out.new_id::<FrameId>().0, generated.id.0);
            generated.frames.push(frame.clone());
        } else if let Some((module, _)) = self.modules.get(&index) {
            frame.id = out.new_id::<FrameId>().0;
            self.unnamed.push((frame.clone(), module.elf.clone()));
        } else {
            // A forked child has outlived the process that generated this code.
            return FrameId::NONE;
        }
        let id = FrameId(frame.id);
        out.writer.define(frame);
        *self.frames.entry((index, address)).or_insert(id)
    }

    /// Notes that a timer has sampled a thread at `address`, unless no stack has kept that frame.
    pub(crate) fn note_sample(&mut self, space: &AddressSpace, address: u64) {
        if let Some(place @ (index, address)) = space.locate(address)
            && let Some((frame, (module, id))) = self.frames.get(&place).zip(self.modules.get(&index))
            && self.sampled.insert(place)
        {
            let frame = schema::Frame { id: frame.0, module: id.0, address, locations: Vec::new() };
            self.newly_sampled.push((frame, module.elf.clone()));
        }
    }

    fn file_of(&self, (index, _): Place) -> Option<&Module> {
        self.modules.get(&index).map(|(module, _)| &**module)
    }

    /// The frame of Python code that has no name, perhaps because a table `is_full`.
    pub(crate) fn unknown_python_frame(&mut self, out: &mut Output, is_full: bool) -> FrameId {
        if is_full {
            out.notice(
                ProcessId::NONE,
                "There is so much Python code that the rest of it is shown as [python].".into(),
            );
        }
        self.python_frame(out, "", ("[python]", 0), 0)
    }

    /// The frame at `line` of a Python function.
    pub(crate) fn python_frame(
        &mut self,
        out: &mut Output,
        file: &str,
        (function, first_line): (&str, i32),
        line: u32,
    ) -> FrameId {
        let is_full = self.python_frames.len() >= MAX_PYTHON_FRAMES
            || self.python_files.len() >= MAX_PYTHON_FILES && !self.python_files.contains_key(file);
        let address = schema::Frame::PYTHON
            | u64::from(crc32fast::hash(function.as_bytes()) ^ first_line as u32) << 32
            | u64::from(line);
        if is_full && !file.is_empty() {
            let known =
                self.python_files.get(file).and_then(|&module| self.python_frames.get(&(module, address)));
            return known.copied().unwrap_or_else(|| self.unknown_python_frame(out, true));
        }
        let module = *self.python_files.entry(file.into()).or_insert_with(|| {
            self.new_python_files.push(file.into());
            out.define(|id| schema::Module { id, path: file.into(), ..Default::default() })
        });
        *self.python_frames.entry((module, address)).or_insert_with(|| {
            let locations = vec![schema::Location { function: function.into(), file: file.into(), line }];
            out.define(|id| schema::Frame { id, module: module.0, address, locations })
        })
    }

    /// The path of `frame` called from `parent`.
    pub fn child(&mut self, out: &mut Output, parent: StackId, frame: FrameId) -> StackId {
        *self
            .stacks
            .entry((parent, frame))
            .or_insert_with(|| out.define(|id| schema::Stack { id, parent: parent.0, frame: frame.0 }))
    }

    /// The path of `frame` with unknown callers.
    pub fn orphan(&mut self, out: &mut Output, frame: FrameId) -> StackId {
        let unknown = self.child(out, StackId::NONE, FrameId::NONE);
        if frame.is_some() { self.child(out, unknown, frame) } else { unknown }
    }

    /// Unwinds a copy of a stack.
    pub fn unwind(
        &mut self,
        space: &mut AddressSpace,
        registers: Registers,
        at_return: bool,
        bytes: &[u8],
    ) -> NativePath {
        self.unwound.clear();
        let whole = space.unwind(&mut self.cache, registers, at_return, bytes, &mut self.unwound);
        // A wrapper is no caller of the program's. As a sample's innermost frame, it is weft's own cost.
        let mut path = self.locate(space, self.unwound.iter().copied().skip((!at_return).into()), whole);
        let innermost =
            self.unwound.first().filter(|_| !at_return).and_then(|address| space.locate_code(*address));
        path.places.splice(..0, innermost);
        path
    }

    /// The path through `addresses`, innermost first, without the wrappers. If not `is_whole`, its start is unknown.
    pub fn locate(
        &self,
        space: &AddressSpace,
        addresses: impl Iterator<Item = u64>,
        is_whole: bool,
    ) -> NativePath {
        let places = addresses.filter_map(|address| space.locate_code(address));
        NativePath {
            places: places
                .filter(|place| !self.file_of(*place).is_some_and(|it| it.is_inline_library))
                .collect(),
            is_whole,
        }
    }

    /// The stack of a thread that is on the `native` path, with any `python` frames that it has.
    pub fn path(&mut self, out: &mut Output, native: &NativePath, python: &PythonStack) -> StackId {
        let (frames, is_whole) = if python.runs.is_empty() {
            (Vec::from_iter(native.places.iter().copied().map(Merged::Native)), native.is_whole)
        } else {
            let roles = native
                .places
                .iter()
                .map(|&place| (place, self.file_of(place).map_or(Role::Other, |it| it.role_at(place.1))));
            interpreter::merge(&Vec::from_iter(roles), native.is_whole, python)
        };
        let mut stack = if is_whole { StackId::NONE } else { self.orphan(out, FrameId::NONE) };
        for frame in frames.into_iter().rev() {
            let frame = match frame {
                Merged::Native(place) => self.frame_at(out, place),
                Merged::Python(frame) => frame,
            };
            stack = match self.stacks.get(&(stack, frame)) {
                Some(&known) => known,
                None if self.stacks.len() < MAX_STACKS => self.child(out, stack, frame),
                None => self.orphan(out, frame),
            };
        }
        stack
    }
}

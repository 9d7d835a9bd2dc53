//! Turns stacks into call paths of functions, and finds the program's own among those.

use rustc_hash::FxHashMap;
use weft_proto::schema::Location;
use weft_proto::*;

use super::callers::{MAX_PLACES, is_system, is_users};
use super::profile::Profile;
use crate::summary::Site;

pub(crate) struct Function {
    pub name: String,
    pub module: ModuleId,
    /// Tells Python functions of one name apart. It is 0 for native ones.
    pub python_id: u64,
    /// It has a name, and is not the system's, a runtime's, or a helper inlined from a header.
    pub own: bool,
    /// It is the program's, and inlined from a header.
    is_inlined: bool,
    /// It is also what its one caller mostly does.
    is_kernel: bool,
}

pub(crate) struct Node {
    pub parent: Option<usize>,
    pub function: usize,
}

/// Call paths as chains of functions, inlined ones included. Stacks that differ only in lines share one.
pub(crate) struct Paths<'a> {
    pub definitions: &'a Definitions,
    pub functions: Vec<Function>,
    pub nodes: Vec<Node>,
    by_name: FxHashMap<(&'a str, ModuleId, u64), usize>,
    by_step: FxHashMap<(Option<usize>, usize), usize>,
    by_stack: FxHashMap<StackId, usize>,
    /// For a stack inside a parallel region, the path of the call that most often started that.
    forks: FxHashMap<StackId, StackId>,
    /// The same by the region's outlined function, for the stacks that were never sampled.
    body_forks: FxHashMap<(ModuleId, &'a str), StackId>,
}

impl<'a> Paths<'a> {
    pub fn new(definitions: &'a Definitions) -> Self {
        let (by_name, by_step, by_stack, forks, body_forks) = Default::default();
        Self {
            definitions,
            functions: Vec::new(),
            nodes: Vec::new(),
            by_name,
            by_step,
            by_stack,
            forks,
            body_forks,
        }
    }

    /// The same, with what `profile` shows of kernels and of regions' callers.
    pub fn of_profile(profile: &Profile, definitions: &'a Definitions) -> Self {
        let mut forks = Vec::from_iter(&profile.forks);
        forks.sort_unstable_by_key(|&(key, ns)| (ns, key));
        let mut paths =
            Self { forks: forks.iter().map(|(key, _)| **key).collect(), ..Self::new(definitions) };
        let by_body = forks.into_iter().filter_map(|(&(stack, fork), _)| Some((paths.body_of(stack)?, fork)));
        paths.body_forks = by_body.collect();
        paths.find_kernels(profile);
        paths
    }

    fn function(&mut self, name: &'a str, file: &str, inlined: bool, frame: FrameId) -> usize {
        let frame = &self.definitions.frames[frame];
        let (id, python_id) = (
            frame.module_id(),
            if frame.is_python() { frame.address >> 32 << 32 | u64::from(frame.module) } else { 0 },
        );
        *self.by_name.entry((name, id, python_id)).or_insert_with(|| {
            let module = &self.definitions.modules[id];
            let is_named = !["", "_start"].contains(&name) && !is_system(id, file, self.definitions);
            let is_inlined =
                is_named && inlined && [".h", ".hh", ".hpp", ".hxx"].iter().any(|it| file.ends_with(it));
            let shown = match (name, module.file_name()) {
                ("", "") => "[unknown]".into(),
                ("", module) => format!("[{}]", module.trim_matches(['[', ']'])),
                _ => name.into(),
            };
            self.functions.push(Function {
                name: shown,
                module: id,
                python_id,
                own: is_named && !is_inlined || module.path == schema::Module::GENERATED,
                is_inlined,
                is_kernel: false,
            });
            self.functions.len() - 1
        })
    }

    fn step(&mut self, parent: Option<usize>, function: usize) -> usize {
        // Frames with no symbol cannot be told apart, so a run of them is one step.
        if let Some(parent) = parent.filter(|&parent| {
            self.nodes[parent].function == function && self.functions[function].name.starts_with('[')
        }) {
            return parent;
        }
        *self.by_step.entry((parent, function)).or_insert_with(|| {
            self.nodes.push(Node { parent, function });
            self.nodes.len() - 1
        })
    }

    /// The node of `frame` when it is called from `node`.
    fn extend(&mut self, mut node: Option<usize>, frame: FrameId) -> Option<usize> {
        let locations = self.definitions.sampled_locations(frame);
        let named = locations.iter().rev().map(|at| (at.function.as_str(), at.file.as_str()));
        for (depth, (name, file)) in named.chain(locations.is_empty().then_some(("", ""))).enumerate() {
            let function = self.function(name, file, depth > 0, frame);
            node = Some(self.step(node, function));
        }
        node
    }

    /// The frames of `stack` from its innermost to the body of its outermost parallel region, if it has one.
    fn inside_region(&self, stack: StackId) -> Option<Vec<FrameId>> {
        let definitions = self.definitions;
        let is_runtime = |frame: FrameId| {
            definitions.modules[definitions.frames[frame].module_id()].runtime() == Api::Openmp
        };
        let mut frames = Vec::from_iter(definitions.frames_of(stack));
        let body = frames
            .array_windows()
            .rposition(|&[callee, caller]| !is_runtime(callee) && is_runtime(caller))?;
        frames.truncate(body + 1);
        Some(frames)
    }

    /// The innermost node of a `stack` that is continued by the `fork` of its region, without the runtime between them.
    pub fn continued(&mut self, stack: StackId, fork: StackId) -> usize {
        let joined = self.inside_region(stack).and_then(|frames| {
            let caller = Some(self.of(fork));
            frames.into_iter().rev().fold(caller, |node, frame| self.extend(node, frame))
        });
        joined.unwrap_or_else(|| self.of(stack))
    }

    /// The innermost node of `stack`. One in a parallel region is continued by the call that usually starts that region.
    pub fn joined(&mut self, stack: StackId) -> usize {
        let usual = || self.body_forks.get(&self.body_of(stack)?);
        match self.forks.get(&stack).or_else(usual) {
            Some(&fork) => self.continued(stack, fork),
            None => self.of(stack),
        }
    }

    /// The outlined function of the outermost parallel region on `stack`.
    fn body_of(&self, stack: StackId) -> Option<(ModuleId, &'a str)> {
        let body = &self.definitions.frames[*self.inside_region(stack)?.last()?];
        Some((body.module_id(), &body.locations.last()?.function))
    }

    /// The innermost node of the `kernel` stack, when that is entered from `node`.
    pub fn through_kernel(&mut self, node: usize, kernel: StackId) -> usize {
        let frames = Vec::from_iter(self.definitions.frames_of(kernel));
        frames.into_iter().rev().fold(node, |node, frame| self.extend(Some(node), frame).unwrap_or(node))
    }

    /// The places on `stack` and on its usual fork, innermost first, each with its module.
    fn places(&self, stack: StackId) -> impl Iterator<Item = (ModuleId, &'a Location)> + use<'a> {
        let definitions = self.definitions;
        let frames = match self.forks.get(&stack).and_then(|&fork| Some((self.inside_region(stack)?, fork))) {
            Some((inside, fork)) => inside.into_iter().chain(definitions.frames_of(fork)).collect(),
            None => Vec::from_iter(definitions.frames_of(stack)),
        };
        frames.into_iter().flat_map(|frame| {
            let module = definitions.frames[frame].module_id();
            definitions.sampled_locations(frame).iter().map(move |at| (module, at))
        })
    }

    /// The innermost node of `stack`.
    pub fn of(&mut self, stack: StackId) -> usize {
        let (definitions, mut missing, mut at) = (self.definitions, Vec::new(), stack);
        while at.is_some() && !self.by_stack.contains_key(&at) && missing.len() < MAX_STACK_DEPTH {
            missing.push(at);
            at = definitions.stacks[at].parent_id();
        }
        let mut node = self.by_stack.get(&at).copied();
        for stack in missing.into_iter().rev() {
            node = self.extend(node, definitions.stacks[stack].frame_id());
            self.by_stack.extend(node.map(|node| (stack, node)));
        }
        node.unwrap_or_else(|| {
            let unknown = self.function("", "", false, FrameId::NONE);
            self.step(None, unknown)
        })
    }

    /// Finds the functions from headers that have one caller, and most of that one's time.
    fn find_kernels(&mut self, profile: &Profile) {
        let mut stacks =
            Vec::from_iter(profile.samples.values().flatten().map(|(&stack, counts)| (stack, counts.0)));
        stacks.sort_unstable();
        let leaves = Vec::from_iter(stacks.into_iter().map(|(stack, count)| (self.of(stack), count)));
        let (mut totals, mut callers) = (vec![0; self.functions.len()], vec![None; self.functions.len()]);
        for (leaf, count) in leaves {
            self.ancestry(leaf).for_each(|node| totals[self.nodes[node].function] += count);
        }
        for node in &self.nodes {
            let caller = node.parent.map(|parent| self.nodes[parent].function);
            let only = callers[node.function].get_or_insert(caller);
            *only = caller.filter(|_| *only == caller);
        }
        // A caller has its place before what it calls.
        for (index, caller) in callers.into_iter().enumerate() {
            let Some((caller, calls)) =
                caller.flatten().map(|caller| (&self.functions[caller], totals[caller]))
            else {
                continue;
            };
            let is_most = (caller.own || caller.is_kernel) && 2 * totals[index] > calls;
            self.functions[index].is_kernel = self.functions[index].is_inlined && is_most;
        }
    }

    /// A node and its callers.
    pub fn ancestry(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&node| self.nodes[node].parent).take(MAX_STACK_DEPTH)
    }

    /// The innermost of the program's own functions on a path, or else its innermost.
    pub fn innermost_own(&self, node: usize) -> usize {
        let mut functions = self.ancestry(node).map(|node| self.nodes[node].function);
        functions.find(|&function| self.functions[function].own).unwrap_or(self.nodes[node].function)
    }

    /// The same, or a [kernel](Self::find_kernels) inside that.
    pub fn innermost_kernel(&self, node: usize) -> usize {
        let mut functions = self.ancestry(node).map(|node| self.nodes[node].function);
        let found =
            functions.find(|&function| self.functions[function].own || self.functions[function].is_kernel);
        found.unwrap_or(self.nodes[node].function)
    }

    /// Where `stack` is within `function`, and within each of the user's functions that led there.
    pub fn path(&self, stack: StackId, function: usize) -> Vec<Site> {
        let (definitions, mut locations) = (self.definitions, self.places(stack));
        let Some((_, own)) = locations.find(|(_, at)| at.function == self.functions[function].name) else {
            return Vec::new();
        };
        let callers = locations.filter(|(module, at)| is_users(*module, at, definitions)).map(|(_, at)| at);
        std::iter::once(own).chain(callers).take(MAX_PLACES).map(Site::at).collect()
    }

    /// The same for the innermost of the program's own functions on `stack`. Empty if there is none.
    pub fn own_path(&mut self, stack: StackId) -> Vec<Site> {
        let node = self.of(stack);
        let function = self.innermost_own(node);
        if self.functions[function].own { self.path(stack, function) } else { Vec::new() }
    }

    /// The line of `function` that `stack` is at, or 0.
    pub fn line(&self, stack: StackId, function: usize) -> u32 {
        let mut locations =
            self.definitions.frames_of(stack).flat_map(|frame| self.definitions.sampled_locations(frame));
        locations.find(|at| at.function == self.functions[function].name).map_or(0, |at| at.line)
    }
}

//! Recognises CPython among a process's modules, and merges its frames with the native ones.

use std::ops::Range;

use weft_python::Layout;
use weft_symbols::Elf;

use crate::python::PythonStack;

/// The CPython in a program or library.
pub struct Interpreter {
    /// `None` if weft does not know its version.
    pub layout: Option<Layout>,
    /// The address of its runtime's state.
    pub runtime: u64,
    /// The size of that.
    pub runtime_bytes: u64,
    evaluator: Range<u64>,
}

impl Interpreter {
    pub(crate) fn of(elf: &Elf) -> Option<Self> {
        weft_python::is_interpreter(|name| elf.exports(name)).then_some(())?;
        let symbol = |name: &str| elf.dynamic_symbols().find(|symbol| symbol.name == name);
        Some(Self {
            layout: Layout::of(|name, bytes| elf.code(symbol(name)?.address, bytes)),
            runtime: symbol(weft_python::RUNTIME).map_or(0, |it| it.address),
            runtime_bytes: symbol(weft_python::RUNTIME).map_or(0, |it| it.size),
            evaluator: symbol(weft_python::EVALUATOR)
                .map_or(0..0, |it| it.address..it.address.saturating_add(it.size)),
        })
    }

    pub(crate) fn role_at(&self, address: u64) -> Role {
        if self.evaluator.contains(&address) { Role::Evaluator } else { Role::Interpreter }
    }
}

/// What a native frame is to a Python program.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// It runs one run of Python frames.
    Evaluator,
    /// Any other function of the interpreter. Its time belongs to the Python line that it serves.
    Interpreter,
    /// The C library's or the `python` program's, which start threads and interpreters.
    StartUp,
    Other,
}

/// A frame of a merged stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Merged<T> {
    Native(T),
    Python(weft_proto::FrameId),
}

/// Puts `python` in place of the interpreter's frames among `native`, which reach the thread's start if `is_whole`.
/// Both are innermost first. Returns the frames, and whether those are whole.
pub(crate) fn merge<T: Copy>(
    native: &[(T, Role)],
    is_whole: bool,
    python: &PythonStack,
) -> (Vec<Merged<T>>, bool) {
    let (mut runs, mut merged) = (python.runs.iter(), Vec::new());
    let is_interpreters = |(_, role): &(T, Role)| matches!(role, Role::Evaluator | Role::Interpreter);
    // Runs are left over where the native stack is cut, or the compiler has split the evaluator.
    let outermost = (native.iter().rposition(|(_, role)| *role == Role::Evaluator))
        .or_else(|| native.iter().position(is_interpreters))
        .filter(|_| is_whole);
    let (inner, outer) = native.split_at(outermost.unwrap_or(native.len()));
    for &(frame, role) in inner {
        match role {
            Role::Evaluator => merged.extend(runs.next().into_iter().flatten().map(|&it| Merged::Python(it))),
            Role::Interpreter => {}
            Role::StartUp | Role::Other => merged.push(Merged::Native(frame)),
        }
    }
    merged.extend(runs.flatten().map(|&it| Merged::Python(it)));
    let is_embedded = outer.iter().any(|(_, role)| *role == Role::Other);
    if is_embedded && python.is_whole {
        merged
            .extend(outer.iter().filter(|it| !is_interpreters(it)).map(|&(frame, _)| Merged::Native(frame)));
    }
    (merged, python.is_whole)
}

#[test]
fn runs_of_python_frames_replace_the_interpreters() {
    use Role::*;
    let runs = vec![vec![weft_proto::FrameId(1), weft_proto::FrameId(2)], vec![weft_proto::FrameId(3)]];
    let shown = |native: &[(char, Role)], is_whole| {
        let frames = merge(native, is_whole, &PythonStack { runs: runs.clone(), is_whole: true }).0;
        String::from_iter(frames.into_iter().map(|frame| match frame {
            Merged::Native(name) => name,
            Merged::Python(id) => char::from_digit(id.0, 10).unwrap(),
        }))
    };
    let (eval, helper) = (('-', Evaluator), ('-', Interpreter));
    let callback =
        [('m', StartUp), ('a', Other), helper, eval, helper, ('b', Other), eval, helper, ('s', StartUp)];
    assert_eq!(shown(&callback, true), "ma12b3");
    assert_eq!(shown(&callback[..6], false), "ma12b3");
    assert_eq!(shown(&[('a', Other), helper, ('s', StartUp), helper], true), "a123");
    assert_eq!(shown(&[eval, eval, helper, ('h', Other), ('s', StartUp)], true), "123hs");
}

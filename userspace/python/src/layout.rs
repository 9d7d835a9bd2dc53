//! The offsets of the fields that lead to a thread's frames. They are fixed up to Python 3.12, and later versions
//! publish them in `_Py_DebugOffsets`.

use crate::RUNTIME;

/// Whether a program or library that `defines` such symbols holds CPython, of any version.
pub fn is_interpreter(defines: impl Fn(&str) -> bool) -> bool {
    defines("PyEval_EvalFrameEx")
}

macro_rules! layout {
    ($($(#[$doc:meta])* $field:ident,)*) => {
        /// Offsets in bytes. The BPF programs' `struct interpreter` has the same fields.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct Layout {
            $($(#[$doc])* pub $field: u32,)*
        }

        impl Layout {
            /// Its fields, in order.
            pub fn fields(&self) -> Vec<u32> {
                vec![$(self.$field),*]
            }
        }
    };
}

layout! {
    /// The 12 of Python 3.12.
    minor,
    /// In the runtime.
    main_interpreter,
    /// In an interpreter.
    first_thread,
    /// In a thread's state.
    next_thread,
    /// There too: its `pthread_t`.
    thread_id,
    /// There too: its innermost frame, or in 3.11 and 3.12 the `_PyCFrame` that has it.
    thread_frame,
    /// In that `_PyCFrame`.
    cframe_frame,
    /// In a frame: its caller.
    frame_previous,
    /// There too.
    frame_code,
    /// There too: a pointer, or before 3.11 a 32-bit index.
    frame_instruction,
    /// There too: the byte `owner`, or in 3.11 `is_entry`.
    frame_owner,
    /// In a code object.
    code_file,
    /// There too.
    code_name,
    /// There too.
    code_first_line,
    /// There too.
    code_flags,
    /// There too: its table of lines.
    code_lines,
    /// There too, from 3.11 on: where its instructions start.
    code_bytecode,
    /// In a string of ASCII: where its characters start.
    ascii_characters,
    /// In any other string.
    other_characters,
    /// How much of a frame holds the fields above.
    frame_bytes,
}

const PYTHON_3_9: Layout = Layout {
    minor: 9,
    main_interpreter: 40,
    first_thread: 8,
    next_thread: 8,
    thread_id: 176,
    thread_frame: 24,
    cframe_frame: 0,
    frame_previous: 24,
    frame_code: 32,
    frame_instruction: 104,
    frame_owner: 0,
    code_file: 104,
    code_name: 112,
    code_first_line: 40,
    code_flags: 36,
    code_lines: 120,
    code_bytecode: 0,
    ascii_characters: 48,
    other_characters: 72,
    frame_bytes: 108,
};

const PYTHON_3_10: Layout = Layout { minor: 10, frame_instruction: 96, ..PYTHON_3_9 };

const PYTHON_3_11: Layout = Layout {
    minor: 11,
    main_interpreter: 48,
    first_thread: 16,
    thread_id: 152,
    thread_frame: 56,
    cframe_frame: 8,
    frame_previous: 48,
    frame_instruction: 56,
    frame_owner: 68,
    code_file: 112,
    code_name: 120,
    code_first_line: 72,
    code_flags: 48,
    code_lines: 136,
    code_bytecode: 184,
    frame_bytes: 72,
    ..PYTHON_3_9
};

const PYTHON_3_12: Layout = Layout {
    minor: 12,
    first_thread: 72,
    thread_id: 136,
    cframe_frame: 0,
    frame_previous: 8,
    frame_code: 0,
    frame_owner: 70,
    code_first_line: 68,
    code_bytecode: 192,
    ascii_characters: 40,
    other_characters: 56,
    ..PYTHON_3_11
};

/// More of `_Py_DebugOffsets` than is read.
const DEBUG_OFFSETS_BYTES: usize = 512;

impl Layout {
    /// In a string: how many characters it has. In a `bytes` object: its size.
    pub const LENGTH: u32 = 16;
    /// In a string: the byte that [`Self::characters`] takes. In a `bytes` object: its contents.
    pub const CONTENTS: u32 = 32;
    /// Among a code object's flags: it is a function's. Any other is freed once it has run, and the next often gets its
    /// address and that of its file's name.
    pub const FUNCTION: u32 = 1;
    /// A frame with this owner or a higher one runs no code, and only marks an entry.
    pub const FIRST_SHIM_OWNER: u8 = 3;

    /// That of an interpreter, whose `variable` gives so many bytes of a symbol. `None` for an unknown version, a
    /// pre-release, and a build that traces references or has no GIL.
    pub fn of<'a>(variable: impl Fn(&str, usize) -> Option<&'a [u8]>) -> Option<Self> {
        const FINAL_RELEASE: u8 = 0xf0;
        let defines = |name| variable(name, 0).is_some();
        if defines("PyModule_Create2TraceRefs") {
            return None;
        }
        match variable("Py_Version", 4) {
            Some(&[FINAL_RELEASE, _, 11, 3]) => Some(PYTHON_3_11),
            Some(&[FINAL_RELEASE, _, 12, 3]) => Some(PYTHON_3_12),
            Some(&[FINAL_RELEASE, _, minor @ (13 | 14), 3]) => {
                Self::published(minor.into(), variable(RUNTIME, DEBUG_OFFSETS_BYTES)?)
            }
            Some(_) => None,
            None if defines("Py_NewRef") => Some(PYTHON_3_10),
            None => defines("PyFrame_GetBack").then_some(PYTHON_3_9),
        }
    }

    fn published(minor: u32, runtime: &[u8]) -> Option<Self> {
        let words = runtime.strip_prefix(b"xdebugpy")?.as_chunks().0;
        let word = |index: usize| u32::try_from(u64::from_le_bytes(*words.get(index)?)).ok();
        // The first word of each structure's part, after the cookie.
        let [runtime, interpreter, thread, frame, code] =
            if minor == 13 { [2, 5, 18, 27, 33] } else { [2, 5, 21, 30, 38] };
        let is_free_threaded = word(1)? != 0;
        (!is_free_threaded).then_some(Self {
            minor,
            // It follows the newest interpreter.
            main_interpreter: word(runtime + 2)?.checked_add(8)?,
            first_thread: word(interpreter + 3)?,
            next_thread: word(thread + 2)?,
            thread_frame: word(thread + 4)?,
            thread_id: word(thread + 5)?,
            frame_previous: word(frame + 1)?,
            frame_code: word(frame + 2)?,
            frame_instruction: word(frame + 3)?,
            frame_owner: word(frame + 5)?,
            code_file: word(code + 1)?,
            code_name: word(code + 2)?,
            code_lines: word(code + 4)?,
            code_first_line: word(code + 5)?,
            // It precedes the number of arguments.
            code_flags: word(code + 6)?.checked_sub(4)?,
            code_bytecode: word(code + 9)?,
            frame_bytes: word(frame + 5)?.checked_add(1)?,
            ..PYTHON_3_12
        })
    }

    /// Where the characters of a string with the byte `state` start, and their width. `None` if they lie elsewhere.
    pub fn characters(&self, state: u8) -> Option<(u32, u8)> {
        const COMPACT: u8 = 1 << 5;
        const ASCII: u8 = 1 << 6;
        let start = if state & ASCII != 0 { self.ascii_characters } else { self.other_characters };
        (state & COMPACT != 0).then_some((start, state >> 2 & 7))
    }
}

#[test]
fn only_known_builds_have_a_layout() {
    let minor = |symbols: &[(&str, &[u8])]| {
        Layout::of(|name, _| Some(symbols.iter().find(|it| it.0 == name)?.1)).map(|layout| layout.minor)
    };
    let runtime = |free_threaded| {
        [&b"xdebugpy"[..], &[0; 8], &[free_threaded, 0, 0, 0, 0, 0, 0, 0], &8u64.to_le_bytes().repeat(61)]
            .concat()
    };
    let [v12, v13, v15] = [12, 13, 15].map(|minor| [0xf0, 1, minor, 3]);
    assert_eq!(minor(&[]), None);
    assert_eq!(minor(&[("PyFrame_GetBack", &[])]), Some(9));
    assert_eq!(minor(&[("Py_Version", &v12), ("Py_NewRef", &[])]), Some(12));
    assert_eq!(minor(&[("Py_Version", &v12), ("PyModule_Create2TraceRefs", &[])]), None);
    assert_eq!(minor(&[("Py_Version", &[0xa1, 0, 12, 3])]), None);
    assert_eq!(minor(&[("Py_Version", &v13), (RUNTIME, &runtime(0))]), Some(13));
    assert_eq!(minor(&[("Py_Version", &v13), (RUNTIME, &runtime(1))]), None);
    assert_eq!(minor(&[("Py_Version", &v15), (RUNTIME, &runtime(0))]), None);
}

//! The numbers that the BPF programs and the Rust code share. The build writes them into a C header.
//!
//! A record is a run of 64-bit words: a head, a time, and what its kind lists below. In the kernel's
//! rings, one more word comes first: the current task's pid << 32 | tid.
//! A `task` is four words: pid << 32 | tid; its birth time, with bit 0 set for a kernel thread and
//! bit 1 for a traced one; and its name.
//!
//! Of the kinds below 16, the kernel writes `ENTER`, `EXIT`, `BINDING` and `STACK`. The others are those of
//! `weft_ebpf_probes::ring`.

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: $type = $value;)*

        /// Every constant, with its name.
        pub const ALL: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

constants! {
    /// Fills the end of a shared-memory ring.
    PAD: u8 = 0;
    /// A call begins: stack pointer, return address, `extra` arguments, then blocks of copied memory. `extra` also
    /// holds `PASSES_ON`.
    /// A block is a word (its words << 32 | its bytes << 8 | its parameter's position), then the bytes.
    ENTER: u8 = 1;
    /// It ends: the stack pointer of its entry, its result, then blocks. `extra` holds `TAIL_CALL`.
    EXIT: u8 = 2;
    /// A Fortran binding of `function` is entered: stack pointer, return address.
    BINDING: u8 = 3;
    /// Failed polls, the last of which ended at this time: return address, count, busy time, first time.
    POLLS: u8 = 4;
    /// A copy of the stack, for the reason in `extra`: instruction, stack and frame pointers, link
    /// register, a time span, the number of bytes, then the bytes.
    STACK: u8 = 5;
    /// Records were dropped before this one: their number, and when the first was.
    LOST: u8 = 6;
    /// The MPI library's own word on a datatype: its handle and its size.
    DATATYPE: u8 = 7;
    /// The same on a communicator: its handle, its size, its remote size, then pairs of world ranks.
    /// `extra` is 1 if it was made before tracing began.
    COMMUNICATOR: u8 = 8;
    /// A record of the OpenCL layer. `function` and `extra` are the layer's to use.
    LAYER: u8 = 9;
    /// One of the inline lane's entries or exits happens again. This is a single word, which `raw::Repeat`
    /// describes. The record that it repeats has its number plus one in place of a CPU.
    REPEAT: u8 = 10;
    /// How many records each thread can number.
    NUMBERS: usize = 512;
    /// The longest record that gets a number.
    MAX_NUMBERED_WORDS: usize = 40;

    /// The previous task, the next task, then the previous one's minor and major faults. `extra` is its state,
    /// and `function` the system call that it sleeps in plus one, or 0. If it is a program's thread and sleeps, then come
    /// its site; a file's key, a futex's address or the inode number of a page fault's file; and the futex's operation << 32 | its value.
    SWITCH: u8 = 16;
    /// The waker, the woken task, its CPU. `extra` is one of the `BY_` constants.
    WAKE: u8 = 17;
    /// The new task.
    FORK: u8 = 18;
    /// The task, the tid that it had, the peak resident pages of its programs so far, and a key of its control groups.
    EXEC: u8 = 19;
    /// The task, its wait status, and that peak. `extra` is 1 for the last thread of its process.
    TASK_EXIT: u8 = 20;
    /// The system call `function` begins.
    SYSCALL_ENTER: u8 = 21;
    /// It ends: its result. If it has used a file, `extra` is its class, and then come its site and the keys of its first
    /// and second file. Any name that follows those was looked up from the first.
    SYSCALL_EXIT: u8 = 22;
    /// An interrupt of the class `extra` ends: its span, the current task's minor and major faults, its name.
    INTERRUPT: u8 = 23;
    /// System calls have ended with no records of their own. Each word is a count << 16 | a call's number, or 0.
    SYSCALLS_COUNTED: u8 = 24;
    /// Part `extra` of the thread's Python frames, for the purpose `function`: how many it has, the address of the next
    /// frame or 0, the time taken so far, then two words a frame. All parts have one time.
    PYTHON_FRAMES: u8 = 25;
    /// A Python code object: its address; its first line, Python's minor version << 32, the widths of the characters of
    /// its name << 40 and of its file << 48, and whether its lines fitted << 56; then blocks of its name, its file and its table of lines.
    PYTHON_CODE: u8 = 26;
    /// A file's key, a length, then that many bytes: the names from the file outwards, each ending in a NUL.
    FILE_PATH: u8 = 27;
    /// The kernel's part of the stack that follows: addresses, innermost first, up to a 0.
    KERNEL_STACK: u8 = 28;

    /// The site of a thread whose stacks may not be read.
    NO_SITE: u64 = 2;
    /// The bits of a file's key that are not its hash. That is 0 if the path may not be read.
    FILE_FLAGS: u64 = 3;
    /// Every key has this one.
    IS_FILE: u64 = 1;
    /// Its writes wait for the storage.
    FILE_IS_SYNCHRONOUS: u64 = 2;
    /// A path gets no more names once it has this many bytes.
    PATH_BYTES: usize = 768;
    /// Set in a path's length if it reaches the root.
    PATH_IS_WHOLE: u64 = 1 << 32;
    /// The most frames of a kernel stack.
    MAX_KERNEL_FRAMES: usize = 32;
    /// The room for the name of a kernel function.
    KERNEL_NAME_BYTES: usize = 128;

    /// The system calls that have a class. The programs compare classes by their order.
    MAX_SYSCALLS: usize = 512;
    /// None of the others.
    CALL_OTHER: u8 = 0;
    /// Sleeps for a given time.
    CALL_SLEEP: u8 = 1;
    /// Reads from a socket.
    CALL_RECEIVE: u8 = 2;
    /// Writes to one.
    CALL_SEND: u8 = 3;
    /// Reads from any descriptor.
    CALL_READ: u8 = 4;
    /// Writes to one.
    CALL_WRITE: u8 = 5;
    /// Copies from its first argument to its third.
    CALL_COPY: u8 = 6;
    /// Copies from its second to its first.
    CALL_SENDFILE: u8 = 7;
    /// Waits until a file is stored.
    CALL_SYNC: u8 = 8;
    /// Reads or changes the metadata of a descriptor.
    CALL_INSPECT: u8 = 9;
    /// Opens a name.
    CALL_OPEN: u8 = 10;
    /// The same in a folder.
    CALL_OPEN_AT: u8 = 11;
    /// Reads or changes the metadata of a name.
    CALL_NAMED: u8 = 12;
    /// The same in a folder.
    CALL_NAMED_AT: u8 = 13;

    /// The waker does none of the following.
    BY_OTHER: u8 = 0;
    /// An interrupt has stopped it, so it is not the cause.
    BY_INTERRUPT: u8 = 1;
    /// It writes to a pipe.
    BY_PIPE_WRITER: u8 = 2;
    /// It reads from one.
    BY_PIPE_READER: u8 = 3;
    /// It uses a socket that was accepted.
    BY_SERVER: u8 = 4;
    /// It uses one that has connected.
    BY_CLIENT: u8 = 5;
    /// It uses one of a pair.
    BY_PEER: u8 = 6;
    /// It exits.
    BY_EXIT: u8 = 7;

    /// The frames are those of the call that is entered next.
    PYTHON_OF_CALL: u16 = 0;
    /// They are those of the stack that follows.
    PYTHON_OF_STACK: u16 = 1;
    /// Some kernels read a sample's time before its BPF program runs, so its frames are dated this much earlier.
    PYTHON_LEAD_NS: u64 = 50_000;
    /// How many frames a part has room for.
    PYTHON_FRAMES_AT_ONCE: usize = 16;
    /// The most Python frames of a stack.
    MAX_PYTHON_FRAMES: usize = 256;
    /// The most bytes of a function's name, and of its file's.
    PYTHON_TEXT_BYTES: usize = 512;

    /// The exit is a jump to another function, whose end is not seen.
    TAIL_CALL: u8 = 1;
    /// The function that is entered may jump to another of the same name.
    PASSES_ON: u8 = 0x80;
    /// The stack is that of a call about to be entered, as its caller sees it.
    STACK_OF_CALL: u8 = 0;
    /// The stack is that of a thread which was asleep when it was first seen.
    STACK_OF_SLEEP: u8 = 1;
    /// The stack is that at which a signal such as SIGSEGV or SIGABRT is delivered. Its span is 1 for a fault, and 0 if
    /// the signal was sent.
    STACK_OF_SIGNAL: u8 = 2;
    /// The stack is that of a call that has got new memory. Its span is the number of bytes.
    STACK_OF_ALLOCATION: u8 = 3;
    /// The stack is that of a sleep, or of a call on a file. Its span is their site.
    STACK_OF_SITE: u8 = 4;
    /// The most bytes of a stack that are copied.
    STACK_BYTES: usize = 32 << 10;
    /// A sleep this long gets a `Slept` event.
    LONG_SLEEP_NS: u64 = 10_000_000;

    /// The previous task can still run.
    STATE_RUNNABLE: u8 = 0;
    /// It sleeps.
    STATE_SLEEPING: u8 = 1;
    /// It sleeps and takes no signals.
    STATE_UNINTERRUPTIBLE: u8 = 2;
    /// It has exited.
    STATE_DEAD: u8 = 3;

    /// A device's interrupt, with its name.
    IRQ_DEVICE: u8 = 0;
    /// A softirq, whose number is `function`.
    IRQ_SOFT: u8 = 1;
    /// The CPU's timer. `function` is 1 if it took a sample.
    IRQ_TIMER: u8 = 2;
    /// A call from another CPU.
    IRQ_CALL: u8 = 3;

    /// A process's flag: it and its descendants are recorded.
    TRACED: u32 = 1;
    /// A process's flag: its stacks may be read.
    STACKS: u32 = 2;
    /// A process's flag: a return probe could crash it.
    FRAGILE: u32 = 4;
    /// The recorder's own flag: its system calls are recorded, so that their cost can be measured.
    CALIBRATING: u32 = 8;
    /// The most programs whose stacks can be asked for by name.
    MAX_DETAILED_NAMES: usize = 32;
    /// From this bit on, a process's flags hold the number of its Python interpreter, or 0.
    INTERPRETER_SHIFT: u32 = 16;
    /// One more than the highest such number.
    MAX_INTERPRETERS: u32 = 2048;
    /// The id of a task outside the recorder's PID namespace.
    FOREIGN_ID: u32 = u32::MAX;

    /// A probe's cookie is its function, or-ed with its ABI at this bit and with the flags below.
    COOKIE_ABI_SHIFT: u32 = 16;
    /// The probe is on a Fortran binding.
    COOKIE_BINDING: u64 = 1 << 20;
    /// The probe is on an outlined function.
    COOKIE_BODY: u64 = 1 << 21;
    /// The probe is on an instruction that leaves the function.
    COOKIE_AT_RET: u64 = 1 << 22;
    /// That instruction is a jump.
    COOKIE_TAIL_CALL: u64 = 1 << 23;
    /// After this function an exception may pass through the process's calls.
    COOKIE_MAKES_FRAGILE: u64 = 1 << 24;
    /// The probe is on an interposer, or on an OpenCL loader.
    COOKIE_PASSES_ON: u64 = 1 << 25;
    /// The probe is this many bytes into its function, at this bit.
    COOKIE_SKIP_SHIFT: u32 = 32;

    /// The most parameters that a probe records.
    MAX_ARGS: usize = 16;
    /// The most blocks that it copies.
    MAX_READS: usize = 4;
    /// The most bytes in each.
    MAX_BLOCK_BYTES: usize = 4096;
    /// The most functions.
    MAX_FUNCTIONS: usize = 2048;
    /// A block's count is fixed.
    COUNT_FIXED: u8 = 0;
    /// It is a parameter.
    COUNT_ARG: u8 = 1;
    /// It is what a parameter points to.
    COUNT_POINTED: u8 = 2;
    /// It is fixed, but the block ends at a NUL.
    COUNT_STRING: u8 = 3;
    /// It is not known, so the block is filled.
    COUNT_UNKNOWN: u8 = 4;
    /// At most this many CPUs share one of the kernel's rings.
    CPUS_PER_RING: u32 = 16;
    /// The most CPUs.
    MAX_CPUS: u32 = 4096;
}

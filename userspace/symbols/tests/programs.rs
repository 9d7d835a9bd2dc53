//! Symbols, lines and stacks of a really compiled and really run program.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;
use weft_symbols::{
    AddressSpace, Elf, Error, Location, Registers, Symbolizer, UnwindCache, function_start, maps,
    open_regular,
};

const SOURCE: &str = include_str!("snapshot.c");

struct Program(TempDir);

impl Program {
    /// Compiles `snapshot.c` to `prog`, then runs `afterwards` beside it.
    fn build(flags: &str, afterwards: &str) -> Self {
        let program = Self(TempDir::new().unwrap());
        fs::write(program.path("snapshot.c"), SOURCE).unwrap();
        program.shell(&format!("cc -O2 -g -fomit-frame-pointer -pthread {flags} snapshot.c -o prog"));
        program.shell(afterwards);
        program
    }

    fn shell(&self, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(&self.0).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn elf(&self) -> Elf {
        open(self.path("prog").to_str().unwrap()).unwrap()
    }

    fn snapshot(&self, arguments: &str) -> Snapshot {
        let (mut space, mut files) = (AddressSpace::default(), Vec::new());
        let mut mappings = maps::parse(&self.shell(&format!("./prog {arguments}")));
        // The program becomes module 0.
        mappings.sort_by_key(|mapping| !mapping.path.ends_with("/prog"));
        for mapping in mappings {
            let elf = if mapping.path == "[vdso]" { Elf::vdso() } else { open(&mapping.path).ok() };
            if let Some(elf) = elf.filter(|_| mapping.executable).map(Arc::new) {
                space.map(mapping.start, mapping.end, mapping.offset, files.len() as u32, elf.clone());
                files.push(elf);
            }
        }
        let bytes = fs::read(self.path("stack")).unwrap();
        let [ip, sp, fp, lr] = std::array::from_fn(|i| u64::from_le_bytes(bytes.as_chunks().0[i]));
        Snapshot { space, files, regs: Registers { ip, sp, fp, lr }, stack: bytes[32..].to_vec() }
    }
}

struct Snapshot {
    space: AddressSpace,
    files: Vec<Arc<Elf>>,
    regs: Registers,
    stack: Vec<u8>,
}

impl Snapshot {
    /// Whether the walk reached the start, and the addresses that lie in the program itself.
    fn unwind(&mut self) -> (bool, Vec<u64>) {
        let mut frames = Vec::new();
        let whole =
            self.space.unwind(&mut UnwindCache::default(), self.regs, false, &self.stack, &mut frames);
        let located = frames.iter().filter_map(|&address| self.space.locate(address));
        (whole, located.filter(|&(module, _)| module == 0).map(|(_, address)| address).collect())
    }

    fn locations(&mut self, symbolizer: &mut Symbolizer) -> Vec<Location> {
        let (whole, frames) = self.unwind();
        assert!(whole, "stopped after {frames:x?}");
        let all = frames.iter().flat_map(|&address| symbolizer.locate(&self.files[0], address));
        all.filter(|location| location.file.ends_with("snapshot.c")).collect()
    }
}

fn open(path: &str) -> Result<Elf, Error> {
    Elf::open(open_regular(path)?, path)
}

fn assert_chain(locations: &[Location], outermost: &str) {
    let names: Vec<_> = locations.iter().map(|location| location.function.as_str()).collect();
    assert_eq!(names, ["handler", "inlined", "realigned", outermost]);
    for location in &locations[1..3] {
        let line = SOURCE.lines().nth(location.line as usize - 1).unwrap();
        assert!(line.ends_with(&format!("// line: {}", location.function)), "{location:?} is {line}");
    }
}

#[test]
fn stacks_reach_their_start_through_signals_and_realigned_frames() {
    for (flags, dynamic) in [("-pie", true), ("-no-pie", true), ("-static", false), ("-static-pie", false)] {
        let program = Program::build(flags, "");
        assert_eq!(program.elf().is_dynamic(), dynamic, "{flags}");
        for (arguments, outermost) in [("", "main"), ("thread", "thread")] {
            assert_chain(&program.snapshot(arguments).locations(&mut Symbolizer::default()), outermost);
        }
    }
}

#[test]
fn a_short_copy_of_the_stack_is_not_called_whole() {
    let mut snapshot = Program::build("", "").snapshot("");
    let (_, all) = snapshot.unwind();
    snapshot.stack.truncate(512);
    let (whole, some) = snapshot.unwind();
    assert!(!whole && some.len() < all.len() && all.starts_with(&some));
}

const SPLIT: &str = "objcopy --only-keep-debug --compress-debug-sections prog prog.debug; strip prog";

#[test]
fn debug_files_are_found_by_link_and_by_build_id() {
    for flags in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let program = Program::build(flags, &format!("{SPLIT}; objcopy --add-gnu-debuglink=prog.debug prog"));
        assert_chain(&program.snapshot("").locations(&mut Symbolizer::default()), "main");

        program.shell(&format!("cc -O1 -g -pthread {flags} snapshot.c -o prog.debug"));
        assert_eq!(program.snapshot("").locations(&mut Symbolizer::default()), [], "from another build");
    }
    let store = "mkdir -p .build-id/ab; mv prog.debug .build-id/ab/cdef01.debug";
    let program = Program::build("-Wl,--build-id=0xabcdef01", &format!("{SPLIT}; {store}"));
    assert_eq!(program.elf().build_id(), [0xab, 0xcd, 0xef, 1]);
    let mut symbolizer = Symbolizer::with_debug_roots(vec![program.path("")]);
    assert_chain(&program.snapshot("").locations(&mut symbolizer), "main");
}

#[test]
fn split_units_give_inlined_frames_unless_they_are_of_another_build() {
    let compile = |flags: &str| format!("cc -g -gsplit-dwarf {flags} -c snapshot.c -o unit.o");
    for (version, afterwards) in [("-gdwarf-5", ""), ("-gdwarf-4", "dwp -e prog -o prog.dwp; rm unit.dwo")] {
        let link = "cc -pthread unit.o -o prog";
        let program =
            Program::build("", &format!("{}; {link}; {afterwards}", compile(&format!("-O2 {version}"))));
        assert_chain(&program.snapshot("").locations(&mut Symbolizer::default()), "main");

        program.shell(&format!("rm -f prog.dwp; {}", compile(&format!("-O1 {version}"))));
        let locations = program.snapshot("").locations(&mut Symbolizer::default());
        assert_eq!(Vec::from_iter(locations.iter().map(|it| &it.function)), ["handler", "realigned", "main"]);
    }
}

#[test]
fn an_embedded_symbol_table_names_a_stripped_programs_functions() {
    let program = Program::build("", "");
    let hidden = program.elf().symbols_named("thread")[0].address;
    program.shell("objcopy --only-keep-debug prog table; strip --strip-debug table; xz table; strip prog");
    program.shell("objcopy --add-section .gnu_debugdata=table.xz prog");
    assert_eq!(Symbolizer::default().locate(&program.elf(), hidden + 4)[0].function, "thread");
}

#[test]
fn a_lambda_is_named_after_the_function_that_holds_it() {
    let program = Program(TempDir::new().unwrap());
    fs::write(program.path("lambdas.cpp"), include_str!("lambdas.cpp")).unwrap();
    for flags in ["", "-gsplit-dwarf"] {
        program.shell(&format!("g++ -O2 -g {flags} lambdas.cpp -o prog"));
        let (elf, mut symbolizer) = (program.elf(), Symbolizer::default());
        let code = elf.symbols_named("each").into_iter().flat_map(|it| it.address..it.address + it.size);
        let names = code.flat_map(|address| symbolizer.locate(&elf, address)).map(|it| it.function);
        assert_eq!(
            Vec::from_iter(BTreeSet::from_iter(names.filter(|name| name.ends_with("operator()")))),
            ["fluid::Grid::relax::{lambda}::operator()", "pressure::{lambda}::operator()"],
            "{flags}"
        );
    }
}

#[test]
fn a_stripped_function_has_a_start_but_not_its_neighbours_name() {
    let program = Program::build("-rdynamic", "");
    let hidden = program.elf().symbols_named("thread")[0].address;
    program.shell("strip prog");
    let (elf, mut symbolizer) = (program.elf(), Symbolizer::default());
    assert_eq!(symbolizer.locate(&elf, hidden + 4), []);
    assert_eq!(function_start(&elf, hidden + 4), Some(hidden));

    let exported = elf.symbols_named("realigned")[0];
    assert!(exported.dynamic && elf.imports().any(|name| name == "pthread_create"));
    assert!(elf.dynamic_symbols().all(|symbol| elf.exports(symbol.name)) && elf.is_executable());
    assert!(!elf.exports("pthread_create") && !elf.exports("thread"));
    assert_eq!(symbolizer.locate(&elf, exported.address + 4)[0].function, "realigned");
    let offset = elf.file_offset(exported.address).unwrap();
    assert_eq!(elf.address_at(offset), Some(exported.address));
    let bytes = fs::read(program.path("prog")).unwrap();
    assert_eq!(elf.code(exported.address, 16), Some(&bytes[offset as usize..][..16]));
}

#[test]
fn a_new_mapping_replaces_only_what_it_covers() {
    let elf = Arc::new(Program::build("", "").elf());
    let main = elf.symbols_named("main")[0].address;
    let offset = elf.file_offset(main).unwrap();
    let mut space = AddressSpace::default();
    space.map(1000, 1030, offset, 1, elf.clone());
    space.map(1010, 1020, offset, 2, elf);
    let found = [999, 1009, 1010, 1020, 1030].map(|address| space.locate(address));
    assert_eq!(found, [None, Some((1, main + 9)), Some((2, main)), Some((1, main + 20)), None]);
    assert_eq!(space.bias(2), Some(1010u64.wrapping_sub(main)));
}

#[test]
fn the_vdso_has_its_functions() {
    assert!(Elf::vdso().unwrap().symbols().any(|symbol| symbol.name.ends_with("clock_gettime")));
}

#[test]
fn a_fifo_or_a_truncated_file_does_no_harm() {
    let link = "objcopy --add-gnu-debuglink=prog.debug prog; rm prog.debug; mkfifo prog.debug";
    let program = Program::build("", &format!("{SPLIT}; {link}"));
    assert!(open_regular(program.path("prog.debug")).is_err());
    let elf = program.elf();
    assert_eq!(Symbolizer::default().locate(&elf, elf.entry()), []);

    let elf = program.elf();
    let open_files = fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|fd| fs::read_link(fd.path()));
    assert_eq!(open_files.filter(|path| *path == program.path("prog")).count(), 0);
    program.shell("truncate -s 100 prog");
    assert_eq!((elf.imports().count(), elf.code(elf.entry(), 4)), (0, None));
    assert!(matches!(open(elf.path()), Err(Error::Damaged)));
}

#[test]
fn damaged_files_and_stacks_never_panic() {
    let program = Program::build("", "");
    let mut snapshot = program.snapshot("");
    let (_, frames) = snapshot.unwind();
    let (sound, stack) = (fs::read(program.path("prog")).unwrap(), snapshot.stack.clone());
    let bias = snapshot.space.bias(0).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut damage = |bytes: &[u8], places: usize| {
        let mut bytes = bytes.to_vec();
        for _ in 0..random.usize(..places) {
            let (at, len, value) = (random.usize(..bytes.len() - 8), random.usize(1..=8), random.u8(..));
            bytes[at..at + len].fill(if random.bool() { 0xff } else { value });
        }
        bytes
    };
    let mut named = 0;
    for _ in 0..400 {
        fs::write(program.path("prog"), damage(&sound, 100)).unwrap();
        let Ok(elf) = open(program.path("prog").to_str().unwrap()).map(Arc::new) else { continue };
        let _ = (
            elf.build_id(),
            elf.is_dynamic(),
            elf.exports("main"),
            elf.imports().count(),
            elf.symbols_named("main"),
        );
        let mut symbolizer = Symbolizer::default();
        for &address in &frames {
            named += symbolizer.locate(&elf, address).len();
            let _ = (function_start(&elf, address), elf.code(address, 64), elf.code(address, usize::MAX));
        }
        snapshot.space.map(bias, bias + sound.len() as u64, 0, 0, elf);
        snapshot.stack = damage(&stack, 20);
        let _ = (snapshot.unwind(), snapshot.space.bias(0));
    }
    assert!(named > 400, "the damage left too little to read");
}

//! Holds the API tables to the installed headers and libraries. `untraced.txt` lists what they leave out.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;

use weft_apis::{Api, Arg, Function, Item, OmpOp, Op, Spelling, functions};
use weft_tests::*;

use crate::installed::{self, Parameter, Prototype};

/// How many arguments a wrapper passes on whatever its row says.
const REGISTER_ARGS: usize = 6;

fn is_left_out(name: &str) -> bool {
    let lines = include_str!("untraced.txt").lines().filter(|line| !line.starts_with('#'));
    let name = CString::new(name).unwrap();
    lines.flat_map(str::split_whitespace).any(|pattern| {
        let pattern = CString::new(pattern).unwrap();
        // SAFETY: both are C strings.
        unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
    })
}

fn rows_by_symbol() -> BTreeMap<String, &'static Function> {
    functions().iter().flat_map(|row| row.symbols().into_iter().map(move |name| (name, row))).collect()
}

#[track_caller]
fn assert_traced_or_left_out<'a>(what: &str, names: impl IntoIterator<Item = &'a str>, at_least: usize) {
    let rows = rows_by_symbol();
    let (traced, others): (BTreeSet<_>, _) = names.into_iter().partition(|name| rows.contains_key(*name));
    let is_named = |name: &&str| is_left_out(name) || weft_apis::untraced_construct(name).is_some();
    let missing: Vec<_> = others.into_iter().filter(|name| !is_named(name)).collect();
    assert!(missing.is_empty(), "{what}: neither traced nor in untraced.txt: {}", missing.join(" "));
    assert!(traced.len() >= at_least, "{what} has only {traced:?}");
}

/// Whether a row may take `parameter` as `arg`.
fn fits(row: &Function, arg: Arg, parameter: &Parameter) -> bool {
    let count = if row.large { "MPI_Count" } else { "int" };
    let is = |base: &str, is_pointer| (parameter.base.as_str(), parameter.is_pointer) == (base, is_pointer);
    let is_named = |words: &[&str]| words.iter().any(|word| parameter.name.contains(word));
    let is_receive = is_named(&["recv"]);
    match arg {
        Arg::X => !is("double", false),
        Arg::Buffer => is("void", true) && !is_receive,
        Arg::RecvBuffer => is("void", true) && is_receive,
        Arg::Elements => is(count, false),
        Arg::RecvElements => is(count, false) && !is_named(&["send"]),
        Arg::Counts => is(count, true) && !is_receive && is_named(&["counts"]),
        Arg::RecvCounts => is(count, true) && is_receive,
        Arg::Type => is("MPI_Datatype", false) && !is_receive,
        Arg::RecvType => is("MPI_Datatype", false) && !is_named(&["send"]),
        Arg::Types => is("MPI_Datatype", true) && !is_receive,
        Arg::RecvTypes => is("MPI_Datatype", true) && is_receive,
        Arg::Dest => is("int", false) && is_named(&["dest"]),
        Arg::Source => is("int", false) && is_named(&["source"]),
        Arg::Tag => is("int", false) && is_named(&["tag"]) && !is_receive,
        Arg::RecvTag => is("int", false) && is_named(&["tag"]) && !is_named(&["send"]),
        Arg::Root => is("int", false) && is_named(&["root"]),
        Arg::Comm => ["MPI_Comm", "MPI_Win", "MPI_File"].iter().any(|base| is(base, false)),
        Arg::Length => is("int", false) && is_named(&["count"]),
        Arg::NewRequest | Arg::Requests => is("MPI_Request", true),
        Arg::OneStatus | Arg::Statuses => is("MPI_Status", true),
        Arg::Flag => is("int", true) && is_named(&["flag"]),
        Arg::Done => is("int", true) && is_named(&["outcount"]),
        Arg::Indices => is("int", true) && is_named(&["ind"]),
        Arg::Answer | Arg::In(Item::Int, _) => is(count, true),
        Arg::NewHandle | Arg::OldHandle | Arg::In(Item::Handle, _) => {
            ["MPI_Comm", "MPI_Group", "MPI_Datatype", "MPI_Message", "MPI_Win", "MPI_File"]
                .iter()
                .any(|base| is(base, true))
        }
        _ => false,
    }
}

/// A wrapper that passes on too few arguments would corrupt the call.
fn agrees(row: &Function, Prototype { result, parameters }: &Prototype) -> bool {
    let has_all = (row.args.len()..=row.args.len().max(REGISTER_ARGS)).contains(&parameters.len());
    result == "int" && has_all && row.args.iter().zip(parameters).all(|(arg, it)| fits(row, *arg, it))
}

/// The C function that `symbol` is a Fortran binding of, in lower case and without its prefix.
fn fortran_stem(symbol: &str) -> Option<String> {
    let name = symbol.to_lowercase();
    let (prefix, mut stem) = name.trim_end_matches('_').split_once('_')?;
    let is_large = stem.ends_with("_large");
    for suffix in ["_large", "_f08ts", "_f08", "_fts"] {
        stem = stem.trim_end_matches(suffix);
    }
    let is_one_case = symbol == name || symbol == symbol.to_uppercase();
    let is_binding = is_one_case && ["mpi", "pmpi", "pmpir", "mpix", "pmpix"].contains(&prefix);
    is_binding.then(|| format!("{stem}{}", if is_large { "_c" } else { "" }))
}

/// Returns the names of the rows that `mpi` has.
fn check_mpi(lab: &Lab, mpi: Mpi) -> BTreeSet<&'static str> {
    let (header, libraries) = (installed::mpi_header(lab, mpi), installed::mpi_exports(lab, mpi));
    let rows = rows_by_symbol();
    let is_c = |name: &&String| name.starts_with("MPI_") && name.contains(char::is_lowercase);
    let runtime = libraries.iter().find(|it| Api::Mpi.is_defined_by(|name| it.contains(name))).unwrap();
    let names = runtime.iter().chain(header.keys()).filter(is_c).map(String::as_str);
    assert_traced_or_left_out(&format!("{mpi:?}"), names, 250);

    let declared = header.iter().filter_map(|(name, prototype)| Some((*rows.get(name)?, prototype)));
    let wrong: Vec<_> = declared.clone().filter(|(row, prototype)| !agrees(row, prototype)).collect();
    let wrong: Vec<_> = wrong.iter().map(|(row, prototype)| (&row.name, row.args, prototype)).collect();
    assert!(wrong.is_empty(), "{mpi:?}: {wrong:?}");

    let by_stem: BTreeMap<_, _> =
        declared.clone().map(|(row, _)| (row.name["MPI_".len()..].to_lowercase(), row)).collect();
    let mut bindings = 0;
    for library in libraries.iter().filter(|it| it.iter().any(|name| name.starts_with("mpi_send_"))) {
        let defines = |name: &str| library.contains(name);
        assert!(weft_apis::is_fortran_binding(defines), "{mpi:?}");
        let spellings = Spelling::used_by(defines);
        let of_row = |symbol: &String| Some((symbol.clone(), *by_stem.get(&fortran_stem(symbol)?)?));
        let (claimed, missed): (Vec<_>, Vec<_>) =
            library.iter().filter_map(of_row).partition(|(symbol, row)| {
                spellings.iter().flat_map(|spelling| spelling.symbols(row)).any(|name| name == *symbol)
            });
        assert!(missed.is_empty(), "{mpi:?}: {:?}", missed.iter().map(|it| &it.0).collect::<Vec<_>>());
        bindings += claimed.len();
    }
    assert!(bindings > 2000, "{mpi:?} has {bindings} Fortran symbols");
    rows.iter().filter(|(name, _)| runtime.contains(*name)).map(|(_, row)| row.name.as_str()).collect()
}

#[test]
fn mpi_rows_agree_with_both_mpis() {
    let lab = Lab::new();
    Mpi::DEBIAN.into_iter().for_each(|mpi| drop(check_mpi(&lab, mpi)));
}

#[test]
#[ignore = "needs the optional tier: cargo xtask test --conda"]
fn mpi_rows_agree_with_the_newest_mpis_and_none_is_misspelt() {
    let lab = Lab::new();
    let found: BTreeSet<_> = crate::OPTIONAL.into_iter().flat_map(|mpi| check_mpi(&lab, mpi)).collect();
    let rows = functions().iter().filter(|row| row.api() == Api::Mpi).map(|row| row.name.as_str());
    assert_eq!(rows.filter(|name| !found.contains(name)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn openmp_rows_agree_with_both_runtimes() {
    let lab = Lab::new();
    let mut found = BTreeSet::new();
    for (runtime, library) in [(OpenMp::Gnu, "libgomp"), (OpenMp::Llvm, "libomp")] {
        let program = Workload::new("recording/critical.c").openmp(runtime).build();
        let symbols = installed::exports(&lab, &program, library).remove(0);
        let is_api = |name: &&str| ["GOMP_", "omp_", "__kmpc_"].iter().any(|start| name.starts_with(start));
        assert_traced_or_left_out(library, symbols.iter().map(String::as_str).filter(is_api), 100);
        found.extend(symbols);
    }
    let rows = functions().iter().filter(|row| matches!(row.op, Op::OpenMp(op) if op != OmpOp::Body));
    let absent = rows.map(|row| row.name.as_str()).filter(|name| !found.contains(*name));
    // These came with GCC 13 and LLVM 16.
    let newer = ["GOMP_taskwait_depend_nowait", "__kmpc_omp_taskwait_deps_51"];
    assert_eq!(absent.filter(|name| !newer.contains(name)).collect::<Vec<_>>(), [""; 0]);
}

/// The unit test of the OpenCL table compares its parameters with the headers.
#[test]
fn opencl_rows_agree_with_the_loader() {
    let lab = Lab::new();
    let symbols =
        installed::exports(&lab, &Workload::new("opencl/timed.c").opencl().build(), "libOpenCL").remove(0);
    assert_traced_or_left_out("libOpenCL", symbols.iter().map(String::as_str), 100);
    let rows = functions().iter().filter(|row| row.api() == Api::OpenCl).map(|row| row.name.as_str());
    assert_eq!(rows.filter(|name| !symbols.contains(*name)).collect::<Vec<_>>(), [""; 0]);
}

//! What the installed headers declare, and what the installed libraries export.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use weft_tests::*;

/// A function's parameter.
#[derive(Debug)]
pub struct Parameter {
    pub name: String,
    /// Its type, less `const` and pointers.
    pub base: String,
    pub is_pointer: bool,
}

/// A function's declaration.
#[derive(Debug)]
pub struct Prototype {
    pub result: String,
    pub parameters: Vec<Parameter>,
}

fn words(text: &str) -> Vec<&str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|it| !["", "const"].contains(it)).collect()
}

/// The functions of `mpi.h` and of Open MPI's extensions, by name.
pub fn mpi_header(lab: &Lab, mpi: Mpi) -> BTreeMap<String, Prototype> {
    let source = "#include <mpi.h>\n#ifdef OPEN_MPI\n#include <mpi-ext.h>\n#endif\n";
    std::fs::write(lab.path("header.c"), source).unwrap();
    let compiler = mpi.compiler("mpicc", "CC", "gcc");
    let text = lab.run(compiler.args(["-E", "-P", "-D__attribute__(x)=", "header.c"])).ok().stdout;
    let parameter = |text: &str| {
        let words = words(text.split('[').next()?);
        let (base, name) = (words.first().filter(|it| **it != "void" || text.contains('*'))?, words.last()?);
        Some(Parameter { name: (*name).into(), base: (*base).into(), is_pointer: text.contains(['*', '[']) })
    };
    let function = |statement: &str| {
        let (head, rest) = statement.split_once('(')?;
        let [.., result, name] = words(head)[..] else { return None };
        let parameters = rest.split(',').filter_map(parameter).collect();
        let is_function = name.starts_with("MPI") && !head.contains("typedef");
        is_function.then(|| (name.into(), Prototype { result: result.into(), parameters }))
    };
    text.split(';').filter_map(function).collect()
}

/// The functions that `program`'s libraries export, of those libraries whose names begin with `prefix`.
pub fn exports(lab: &Lab, program: &Path, prefix: &str) -> Vec<BTreeSet<String>> {
    let listing = lab.run(Cmd::new("ldd").arg(program)).ok().stdout;
    let libraries = listing.lines().filter(|line| line.trim().starts_with(prefix));
    let functions = |path: &str| {
        let symbols = lab.run(Cmd::new("nm").args(["-D", "--defined-only", path])).ok().stdout;
        let name = |line: &str| match line.split([' ', '@']).collect::<Vec<_>>()[..] {
            [_, "T" | "W" | "i", name, ..] => Some(name.to_owned()),
            _ => None,
        };
        symbols.lines().filter_map(name).collect()
    };
    libraries.filter_map(|line| line.split_whitespace().nth(2)).map(functions).collect()
}

/// The functions of each library of an MPI, with its Fortran bindings.
pub fn mpi_exports(lab: &Lab, mpi: Mpi) -> Vec<BTreeSet<String>> {
    let flags = ["-DBINDING=1", "-fallow-argument-mismatch", "-w", "-Wl,--no-as-needed"];
    exports(lab, &Workload::new("recording/bindings.F90").mpi(mpi).flags(flags).build(), "libmpi")
}

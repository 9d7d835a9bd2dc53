//! From linker names to the names in the source, for C, C++, Fortran and Rust, and back.

use std::fmt;

use addr2line::gimli::DW_LANG_Rust;
use cpp_demangle::DemangleOptions;

/// What compilers append to a whole copy of a function.
const CLONES: [&str; 7] =
    [".isra", ".constprop", ".lto_priv", ".llvm", ".localalias", ".specialized", ".__uniq"];
/// What they append to a piece that they split off one.
const PIECES: [&str; 2] = [".cold", ".part"];

/// The name of a function as its source spells it, without parameters or return type. Clones and pieces get
/// their function's name; an outlined OpenMP region keeps its suffix, as in `Grid::relax._omp_fn.0`.
pub fn demangle(symbol: &str) -> String {
    if let Some(name) = rust(symbol) {
        return name;
    }
    let (base, suffix) = split_suffix(symbol);
    let name = cpp(base, DemangleOptions::new().no_params().no_return_type()).or_else(|| fortran(base));
    let made_up = CLONES.iter().chain(&PIECES).filter_map(|marker| find_marker(suffix, marker)).min();
    format!("{}{}", name.as_deref().unwrap_or(base), &suffix[..made_up.unwrap_or(suffix.len())])
}

fn split_suffix(symbol: &str) -> (&str, &str) {
    symbol.split_at(symbol.find('.').unwrap_or(symbol.len()))
}

/// Go's `main.partition` has no `.part` in it.
fn find_marker(suffix: &str, marker: &str) -> Option<usize> {
    let ends_at = |end: usize| suffix.as_bytes().get(end).is_none_or(|&next| next == b'.');
    suffix.match_indices(marker).map(|(at, _)| at).find(|at| ends_at(at + marker.len()))
}

fn rust(symbol: &str) -> Option<String> {
    // Rust's older scheme is valid C++ too, and differs only by the hash at its end.
    let hashed = || symbol.rfind("17h").is_some_and(|at| symbol.as_bytes().get(at + 19) == Some(&b'E'));
    let is_rust = symbol.starts_with("_R") || (symbol.starts_with("_ZN") && hashed());
    is_rust.then(|| addr2line::demangle(symbol, DW_LANG_Rust))?
}

fn cpp(symbol: &str, options: DemangleOptions) -> Option<String> {
    /// Back-references let a short symbol stand for gigabytes of text.
    struct Bounded(String);
    impl fmt::Write for Bounded {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0.push_str(text);
            if self.0.len() > 4096 { Err(fmt::Error) } else { Ok(()) }
        }
    }
    if !symbol.starts_with("_Z") {
        return None;
    }
    let mut out = Bounded(String::new());
    cpp_demangle::Symbol::new(symbol).ok()?.structured_demangle(&mut out, &options).ok()?;
    // SYCL names a kernel by the name of a type.
    Some(out.0.strip_prefix("typeinfo name for ").unwrap_or(&out.0).into())
}

/// Module procedures of gfortran, Flang and Intel Fortran. A lone trailing underscore could as well be C.
fn fortran(symbol: &str) -> Option<String> {
    let gnu = || symbol.strip_prefix("__")?.split_once("_MOD_");
    let flang = || symbol.strip_prefix("_QM")?.split_once('P');
    let intel = || symbol.strip_suffix('_').filter(|name| !name.starts_with('_'))?.split_once("_mp_");
    match gnu().or_else(flang).or_else(intel) {
        Some((module, name)) => Some(format!("{module}::{name}")),
        None => symbol.strip_prefix("_QP").map(str::to_owned),
    }
}

/// A function's name as a user typed it.
pub(crate) struct Query<'a> {
    text: &'a str,
    lower: String,
    /// An identifier that any matching symbol contains, which spares demangling the rest.
    needle: &'a str,
}

impl<'a> Query<'a> {
    pub fn new(text: &'a str) -> Self {
        let path = text.split(['(', '<', '.']).next().unwrap_or_default();
        let last = path.rsplit(':').next().unwrap_or_default().trim().trim_start_matches('~');
        let needle = if last.starts_with("operator") { "" } else { last };
        Self { text, lower: text.to_ascii_lowercase(), needle }
    }

    pub fn matches(&self, symbol: &str) -> bool {
        if symbol == self.text {
            return true;
        }
        let (base, suffix) = split_suffix(symbol);
        if self.text.is_empty() || PIECES.iter().any(|piece| find_marker(suffix, piece).is_some()) {
            return false;
        }
        // Fortran ignores case, and its compilers write symbols in lower case.
        if base.strip_suffix('_') == Some(&self.lower) || fortran(base).is_some() {
            let name = demangle(symbol);
            let is_module_procedure = name.contains("::");
            let name = if is_module_procedure { &name } else { name.strip_suffix('_').unwrap_or(&name) };
            return ends_with_path(name, &self.lower);
        }
        if !symbol.contains(self.needle) {
            return false;
        }
        let name = demangle(symbol);
        let is_whole = !name.ends_with(|c: char| c.is_ascii_digit()) || !name.contains('.');
        let with_parameters = || {
            let full = cpp(base, DemangleOptions::new().no_return_type()).unwrap_or_default();
            let squeezed = |text: &str| text.replace(' ', "").trim_end_matches("const").to_owned();
            ends_with_path(&squeezed(&full), &squeezed(self.text))
        };
        ends_with_path(&name, self.text)
            || ends_with_path(&without_template_arguments(&name), self.text)
            || (self.text.contains('(') && is_whole && with_parameters())
    }
}

/// Whether `name` is `tail`, or `tail` inside some namespace.
fn ends_with_path(name: &str, tail: &str) -> bool {
    name.strip_suffix(tail).is_some_and(|scope| scope.is_empty() || scope.ends_with("::"))
}

fn without_template_arguments(name: &str) -> String {
    let mut depth = 0;
    let outside = |&c: &char| {
        let before = depth;
        depth += i32::from(c == '<') - i32::from(c == '>');
        before == 0 && depth == 0
    };
    name.chars().filter(outside).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_as_in_the_source() {
        for (symbol, name) in [
            ("main", "main"),
            ("solve.constprop.0.isra.0", "solve"),
            ("main._omp_fn.1.cold", "main._omp_fn.1"),
            (".omp_outlined..3", ".omp_outlined..3"),
            ("main.partition", "main.partition"),
            ("_ZN4Grid5relaxEid", "Grid::relax"),
            ("_ZN4Grid5relaxEid._omp_fn.0", "Grid::relax._omp_fn.0"),
            ("_Z3dotIdET_PKS0_", "dot<double>"),
            ("_ZTSZ4mainE10vector_add", "main::vector_add"),
            ("__ocean_MOD_step", "ocean::step"),
            ("_QMoceanPstep", "ocean::step"),
            ("ocean_mp_step_", "ocean::step"),
            ("dgemm_", "dgemm_"),
            ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("_RNvCs1234_4mesh6refine", "mesh::refine"),
            ("_Znonsense", "_Znonsense"),
        ] {
            assert_eq!(demangle(symbol), name);
        }
    }

    #[test]
    fn a_query_finds_calls_of_its_function_only() {
        for (query, symbol, expected) in [
            ("relax", "_ZN4Grid5relaxEid", true),
            ("Grid::relax", "_ZN4Grid5relaxEid.isra.0", true),
            ("Grid::relax(int,double)", "_ZN4Grid5relaxEid", true),
            ("Grid::relax(int)", "_ZN4Grid5relaxEid", false),
            ("Grid::relax(int, double)", "_ZN4Grid5relaxEid._omp_fn.0", false),
            ("lax", "_ZN4Grid5relaxEid", false),
            ("dot", "_Z3dotIdET_PKS0_", true),
            ("solve", "solve.cold", false),
            ("solve", "solve.part.0", false),
            ("solve", "solve._omp_fn.0", false),
            ("solve._omp_fn.0", "solve._omp_fn.0", true),
            ("DGEMM", "dgemm_", true),
            ("dgemm", "dgemm_._omp_fn.0", false),
            ("Step", "__ocean_MOD_step", true),
            ("ocean::step", "__ocean_MOD_step", true),
            ("ice::step", "__ocean_MOD_step", false),
            ("", "main", false),
        ] {
            assert_eq!(Query::new(query).matches(symbol), expected, "{query} against {symbol}");
        }
    }
}

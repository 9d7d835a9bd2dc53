//! The symbols of MPI's Fortran bindings.

use crate::{Function, MpiOp, Op};

/// One way to turn an MPI function's name into a Fortran symbol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spelling {
    suffix: &'static str,
    is_upper_case: bool,
    /// It is for the large-count forms.
    large: bool,
}

const fn small(suffix: &'static str) -> Spelling {
    Spelling { suffix, is_upper_case: false, large: false }
}

const fn large(suffix: &'static str) -> Spelling {
    Spelling { suffix, is_upper_case: false, large: true }
}

impl Spelling {
    /// That of most compilers, outside `use mpi_f08`.
    pub(crate) const USUAL: Self = small("_");

    /// Those of `mpif.h` and `use mpi`, then those of `use mpi_f08`. For large counts, MPICH has `_large`, and
    /// Open MPI 6 has the standard's `_c`.
    pub const ALL: [Self; 11] = [
        Self::USUAL,
        small("__"),
        small(""),
        Self { is_upper_case: true, ..small("") },
        small("_fts_"),
        small("_f08_"),
        small("_f08ts_"),
        large("_f08_large_"),
        large("_f08ts_large_"),
        large("_c_f08_"),
        large("_c_f08ts_"),
    ];

    /// Those that a library which `defines` these symbols may use.
    pub fn used_by(defines: impl Fn(&str) -> bool) -> Vec<Self> {
        // Functions with a buffer can have a suffix of their own.
        let is_used = |it: &Self| {
            ["send", "type_contiguous"]
                .iter()
                .any(|stem| ["mpi", "pmpi"].iter().any(|prefix| defines(&it.spell(prefix, stem))))
        };
        // A tool defines only the functions that it cares for.
        let has_every_function = crate::is_fortran_binding(&defines);
        Self::ALL.into_iter().filter(|it| !has_every_function || is_used(it)).collect()
    }

    fn spell(self, prefix: &str, stem: &str) -> String {
        let mut symbol = [prefix, "_", stem, self.suffix].concat();
        if self.is_upper_case {
            symbol.make_ascii_uppercase()
        } else {
            symbol.make_ascii_lowercase()
        }
        symbol
    }

    /// The symbols of `function` in this spelling, with those of the profiling interface.
    pub fn symbols(self, function: &Function) -> impl Iterator<Item = String> {
        let prefixes: &[_] = match function.op {
            _ if function.large != self.large => &[],
            Op::Mpi(MpiOp::CollectiveInit(_)) => &["mpi", "pmpi", "pmpir", "mpix", "pmpix"],
            Op::Mpi(_) if self.suffix.contains("f08") => &["mpi", "pmpi", "pmpir"],
            Op::Mpi(_) => &["mpi", "pmpi"],
            _ => &[],
        };
        let stem = function.name.trim_start_matches("MPI_").trim_end_matches("_c");
        prefixes.iter().map(move |prefix| self.spell(prefix, stem))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_symbol_belongs_to_the_row_with_its_size_of_counts() {
        let owner = |symbol: &str| {
            let mut rows = crate::functions().iter();
            rows.find(|row| row.fortran_symbols().contains(&symbol.into())).map(|row| row.name.as_str())
        };
        assert_eq!(owner("mpi_alltoallv_"), Some("MPI_Alltoallv"));
        assert_eq!(owner("mpi_alltoallv_f08ts_large_"), Some("MPI_Alltoallv_c"));
        assert_eq!(owner("mpi_send_c_f08_"), Some("MPI_Send_c"));
    }
}

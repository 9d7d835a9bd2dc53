//! One table per traced API: function, role and arguments to capture.
//!
//! Both lanes and the decoder are driven by [`functions`], so a new function is one row.
#![forbid(unsafe_code)]

mod abi;
mod capture;
pub mod cuda;
mod descriptor;
mod fortran;
mod gloo;
mod modules;
mod mpi;
pub mod opencl;
mod openmp;
pub mod ranges;
mod synchronisation;

use std::sync::LazyLock;

pub use abi::{Abi, Status};
pub use capture::{Arg, Count, Item, MAX_ARGS, MAX_READS, Read};
pub use descriptor::Descriptor;
pub use fortran::Spelling;
pub use gloo::GlooOp;
pub use modules::{is_fortran_binding, is_mpi_interposer, is_mpi_plug_in, is_opencl_driver};
pub use mpi::{CommOp, MpiOp, Shape, TypeOp};
pub use openmp::{OmpOp, untraced_construct};
pub use synchronisation::Synchronisation;

/// A traced API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Api {
    Mpi,
    OpenMp,
    OpenCl,
    Gloo,
    Nccl,
    Nvtx,
    Cuda,
}

impl Api {
    /// All that both lanes trace.
    pub const ALL: [Self; 3] = [Self::Mpi, Self::OpenMp, Self::OpenCl];
    /// Those, and the ones that only the inline library can.
    pub const EVERY: [Self; 7] =
        [Self::Mpi, Self::OpenMp, Self::OpenCl, Self::Gloo, Self::Nccl, Self::Nvtx, Self::Cuda];

    /// Its name in messages.
    pub fn name(self) -> &'static str {
        self.descriptor().name
    }
}

/// What a function does, as far as weft decodes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Op {
    Mpi(MpiOp),
    OpenMp(OmpOp),
    OpenCl(opencl::ClOp),
    Gloo(GlooOp),
    Nccl,
    /// Stands for every range.
    Nvtx,
    Cuda(cuda::CudaOp),
}

/// A row of a table. Every argument and result is an integer or a pointer.
#[derive(Clone, Debug)]
pub struct Function {
    /// Its name in reports.
    pub name: String,
    /// What it does.
    pub op: Op,
    /// Its parameters. Trailing ones may be left out if there are at most six in all.
    pub args: &'static [Arg],
    /// Its element counts have 64 bits.
    pub large: bool,
    /// The memory that both lanes copy.
    pub reads: Vec<Read>,
    /// How it synchronises, if it is a call on a window or a file.
    pub synchronisation: Option<Synchronisation>,
    positions: [u8; Arg::NAMED],
}

impl Function {
    fn new(name: &str, op: Op, args: &'static [Arg]) -> Self {
        let mut positions = [u8::MAX; Arg::NAMED];
        for (position, arg) in args.iter().enumerate().rev() {
            if let Some(slot) = arg.slot() {
                positions[slot] = position as u8;
            }
        }
        let large = matches!(op, Op::Mpi(_)) && name.ends_with("_c");
        let is_on_object = matches!(op, Op::Mpi(MpiOp::OneSided | MpiOp::File));
        let (reads, synchronisation) =
            (capture::reads(args, large), Synchronisation::of(name).filter(|_| is_on_object));
        Self { name: name.into(), op, args, large, reads, synchronisation, positions }
    }

    /// Its API.
    pub fn api(&self) -> Api {
        match self.op {
            Op::Mpi(_) => Api::Mpi,
            Op::OpenMp(_) => Api::OpenMp,
            Op::OpenCl(_) => Api::OpenCl,
            Op::Gloo(_) => Api::Gloo,
            Op::Nccl => Api::Nccl,
            Op::Nvtx => Api::Nvtx,
            Op::Cuda(_) => Api::Cuda,
        }
    }

    /// Where `arg` is among its parameters.
    #[inline]
    pub fn position(&self, arg: Arg) -> Option<usize> {
        let position = self.positions[arg.slot()?];
        (position != u8::MAX).then_some(position.into())
    }

    /// Whether the inline lane's events can depend on the value of the parameter at `position`, as opposed to
    /// what it points to. Calls that differ only in the others are the same to weft.
    pub fn value_matters(&self, position: usize) -> bool {
        let is_read = self.reads.iter().any(|read| usize::from(read.pointer) == position);
        match self.op {
            Op::Mpi(MpiOp::Control | MpiOp::Communicator(_) | MpiOp::Datatype(_)) => true,
            _ if self.synchronisation.is_some() => !is_read,
            Op::Mpi(_) | Op::OpenMp(_) | Op::Nccl => {
                !is_read && self.args.get(position).is_some_and(|arg| *arg != Arg::X)
            }
            // The layer describes the command.
            Op::OpenCl(_) => false,
            Op::Gloo(_) | Op::Nvtx | Op::Cuda(_) => false,
        }
    }

    /// Whether it returns at once, so that programs call it in a loop.
    pub fn is_poll(&self) -> bool {
        matches!(self.op, Op::Mpi(MpiOp::Test) | Op::OpenMp(OmpOp::TryLock))
            || self.position(Arg::Flag).is_some()
    }

    /// Whether it only hands out a loop's chunks or a section, and so waits for no other thread.
    pub fn never_waits(&self) -> bool {
        self.op == Op::OpenMp(OmpOp::Share)
            && !["_reduce", "_copy_"].iter().any(|word| self.name.contains(word))
            && !self.awaits_iterations()
    }

    /// Whether it may wait for another thread's iterations of an ordered loop.
    pub fn awaits_iterations(&self) -> bool {
        self.op == Op::OpenMp(OmpOp::Share)
            && (self.name.contains("_ordered_") || self.name.ends_with("_wait"))
    }

    /// Whether it is a collective with a count for each rank.
    #[inline]
    pub fn has_arrays(&self) -> bool {
        self.position(Arg::Counts).or(self.position(Arg::RecvCounts)).is_some()
    }

    /// Whether it starts or prepares a message or a collective.
    pub fn communicates(&self) -> bool {
        use MpiOp::*;
        matches!(self.op, Op::Mpi(Transfer | TransferInit | MatchedRecv | Collective(_) | CollectiveInit(_)))
    }

    /// Whether other calls cannot be understood without it: it starts or ends MPI, or makes or frees an object.
    pub fn is_structural(&self) -> bool {
        use MpiOp::*;
        matches!(
            self.op,
            Op::Mpi(Init | Finalize | Control | ErrorHandler | Communicator(_) | Datatype(_))
                | Op::Mpi(TransferInit | CollectiveInit(_) | RequestFree)
        ) || matches!(self.synchronisation, Some(Synchronisation::Create | Synchronisation::Free))
    }

    /// The symbols that a runtime defines it under.
    pub fn symbols(&self) -> Vec<String> {
        match self.op {
            // Open MPI 4 has these as an extension.
            Op::Mpi(MpiOp::CollectiveInit(_)) => {
                ["PMPI", "MPI", "PMPIX", "MPIX"].map(|prefix| self.name.replacen("MPI", prefix, 1)).into()
            }
            Op::Mpi(_) => vec![format!("P{}", self.name), self.name.clone()],
            Op::OpenMp(OmpOp::Body) | Op::Nvtx => Vec::new(),
            Op::Gloo(_) => gloo::symbols(&self.name),
            Op::OpenMp(_) if self.name.starts_with("omp_") => {
                vec![self.name.clone(), format!("{}_", self.name)]
            }
            _ => vec![self.name.clone()],
        }
    }

    /// The symbols of its Fortran bindings, which call it.
    pub fn fortran_symbols(&self) -> Vec<String> {
        Spelling::ALL.into_iter().flat_map(|spelling| spelling.symbols(self)).collect()
    }
}

/// The index in [`functions`] of the row that stands for every outlined OpenMP function.
pub const BODY: u16 = 0;

/// Every row. Raw records name a function by its index here, which files do not store.
pub fn functions() -> &'static [Function] {
    static ALL: LazyLock<Vec<Function>> = LazyLock::new(|| {
        let mut all = Vec::new();
        for &(names, op, args) in openmp::ROWS {
            all.extend(names.split_whitespace().map(|name| Function::new(name, Op::OpenMp(op), args)));
        }
        for &(names, op, args) in mpi::ROWS {
            for name in names.split_whitespace() {
                let function = Function::new(&format!("MPI_{name}"), Op::Mpi(op), args);
                let count = function.position(Arg::Elements).or(function.position(Arg::RecvElements));
                if count.is_some() || function.has_arrays() {
                    all.push(Function::new(&format!("MPI_{name}_c"), Op::Mpi(op), args));
                }
                all.push(function);
            }
        }
        all.extend(opencl::ROWS.iter().map(|&(name, op, args)| Function::new(name, Op::OpenCl(op), args)));
        all.extend(gloo::ROWS.iter().map(|&(name, op, _)| Function::new(name, Op::Gloo(op), &[Arg::X; 7])));
        for &(names, args) in cuda::NCCL_ROWS {
            all.extend(names.split_whitespace().map(|name| Function::new(name, Op::Nccl, args)));
        }
        all.push(Function::new("nvtxRange", Op::Nvtx, &[]));
        let names = cuda::FUNCTIONS.split_whitespace();
        all.extend(names.map(|name| Function::new(name, Op::Cuda(cuda::CudaOp::of(name)), &[])));
        all
    });
    &ALL
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_fits_a_raw_record_and_has_its_own_symbols() {
        let mut names = std::collections::HashSet::new();
        for function in functions() {
            assert!(function.args.len() <= MAX_ARGS, "{}", function.name);
            for at_exit in [false, true] {
                let reads = function.reads.iter().filter(|read| read.at_exit == at_exit);
                assert!(reads.count() <= MAX_READS, "{}", function.name);
            }
            for symbol in [function.symbols(), function.fortran_symbols()].concat() {
                assert!(names.insert(symbol.clone()), "{} claims {symbol} too", function.name);
            }
        }
        assert_eq!(functions()[usize::from(BODY)].op, Op::OpenMp(OmpOp::Body));
    }
}

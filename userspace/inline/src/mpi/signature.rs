//! What a wrapper knows of its function when it is compiled.
//!
//! Looking each argument up in the function's row is a third of a wrapper's work. So the functions that programs
//! call in their inner loops have wrappers of their own, for each of the two usual ABIs.

use weft_apis::Arg::*;
use weft_apis::{Abi, Arg};

pub const SEND: usize = 0;
pub const ISEND: usize = 1;
pub const RECV: usize = 2;
pub const IRECV: usize = 3;
pub const WAIT: usize = 4;
pub const WAITALL: usize = 5;
pub const TEST: usize = 6;
pub const ALLREDUCE: usize = 7;

/// A function whose row says otherwise gets the general wrapper.
pub const COMMON: [&[Arg]; 8] = [
    &[X, Elements, Type, Dest, Tag, Comm],
    &[X, Elements, Type, Dest, Tag, Comm, NewRequest],
    &[X, RecvElements, X, Source, RecvTag, Comm, OneStatus],
    &[X, RecvElements, X, Source, RecvTag, Comm, NewRequest],
    &[Requests, OneStatus],
    &[Length, Requests, Statuses],
    &[Requests, Flag, OneStatus],
    &[X, X, Elements, Type, X, Comm],
];

pub trait Signature {
    /// The function's parameters and its library's ABI, if they are known.
    const KNOWN: Option<(&'static [Arg], Abi)>;
}

/// Any function of any ABI.
pub struct General;

impl Signature for General {
    const KNOWN: Option<(&'static [Arg], Abi)> = None;
}

/// The function at `INDEX` of [`COMMON`], in MPICH's ABI or else in Open MPI's.
pub struct Common<const INDEX: usize, const MPICH: bool>;

impl<const INDEX: usize, const MPICH: bool> Signature for Common<INDEX, MPICH> {
    const KNOWN: Option<(&'static [Arg], Abi)> =
        Some((COMMON[INDEX], if MPICH { Abi::Mpich } else { Abi::OpenMpi }));
}

/// Where `arg` is among `args`. It has no loop, so that it compiles to a constant.
#[inline(always)]
pub fn position(args: &[Arg], arg: Arg) -> Option<usize> {
    let at = |index: usize| args.get(index).map(std::mem::discriminant) == Some(std::mem::discriminant(&arg));
    macro_rules! first_of {
        ($($index:literal)*) => { $(if at($index) { Some($index) } else)* { None } };
    }
    first_of!(0 1 2 3 4 5 6)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_common_signature_is_a_functions_and_gives_its_positions() {
        for args in COMMON {
            let row = weft_apis::functions().iter().find(|row| row.args == args).unwrap();
            for &arg in args.iter().chain(&[Root]).filter(|arg| **arg != X) {
                assert_eq!(position(args, arg), row.position(arg), "{} {arg:?}", row.name);
            }
        }
    }
}

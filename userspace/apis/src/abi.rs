//! How the MPI libraries differ in their handles, constants and statuses.

use crate::capture::Item;

/// A binary interface of MPI.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Abi {
    /// Calls are timed, and their arguments are left alone.
    #[default]
    Unknown,
    /// Open MPI and its relatives.
    OpenMpi,
    /// MPICH and its relatives: MVAPICH, Intel MPI and Cray MPICH.
    Mpich,
    /// The standard ABI of MPI-5.
    Standard,
}

/// What an `MPI_Status` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Status {
    pub source: i32,
    pub tag: i32,
    /// The standard ABI leaves this and `cancelled` to each library.
    pub bytes: Option<u64>,
    pub cancelled: Option<bool>,
}

/// The suffixes of Open MPI's `ompi_mpi_*` datatypes, by size.
const OPEN_MPI_TYPES: &[(u64, &str)] = &[
    (
        1,
        "byte packed char signed_char unsigned_char character c_bool cxx_bool int8_t uint8_t integer1 logical1",
    ),
    (2, "short unsigned_short int16_t uint16_t integer2 logical2"),
    (4, "int unsigned float wchar int32_t uint32_t integer logical real integer4 logical4 real4"),
    (6, "short_int"),
    (
        8,
        "long unsigned_long long_long_int unsigned_long_long double int64_t uint64_t aint offset count dblprec",
    ),
    (
        8,
        "integer8 logical8 real8 cplex complex8 c_complex c_float_complex cxx_cplex 2int 2integer 2real float_int",
    ),
    (12, "double_int long_int"),
    (16, "long_double real16 dblcplex complex16 c_double_complex cxx_dblcplex 2dblprec 2cplex"),
    (20, "longdbl_int"),
    (32, "complex32 c_long_double_complex cxx_ldblcplex 2dblcplex"),
];

impl Abi {
    /// All of them, in the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Unknown, Self::OpenMpi, Self::Mpich, Self::Standard];
    /// `MPI_UNDEFINED`, on which they agree.
    pub const UNDEFINED: i32 = -32766;

    /// The ABI of the MPI library at `path`, which `defines` these symbols.
    pub fn detect(path: &str, defines: impl Fn(&str) -> bool) -> Self {
        // The standard fixes this name, and a library's two builds share their marker symbols.
        if path.rsplit('/').next().is_some_and(|name| name.starts_with("libmpi_abi")) {
            Self::Standard
        } else if defines("ompi_mpi_comm_world") {
            Self::OpenMpi
        } else if defines("MPIR_Dup_fn") || defines("MPIR_Err_create_code") {
            Self::Mpich
        } else {
            Self::Unknown
        }
    }

    /// The size of `item` in bytes, or 0 if it is not known.
    #[inline]
    pub fn size_of(self, item: Item) -> usize {
        match (item, self) {
            (Item::Char, _) => 1,
            (Item::Int, _) | (Item::Handle, Self::Mpich) => 4,
            (Item::Word, _) | (Item::Handle, Self::OpenMpi | Self::Standard) => 8,
            (Item::Status, Self::OpenMpi) => 24,
            (Item::Status, Self::Mpich) => 20,
            (Item::Status, Self::Standard) => 32,
            (_, Self::Unknown) => 0,
        }
    }

    /// The handle in a register, whose upper half means nothing where handles are integers.
    #[inline]
    pub fn handle(self, register: u64) -> u64 {
        if self == Self::Mpich { register & 0xffff_ffff } else { register }
    }

    /// Whether a status pointer is `MPI_STATUS_IGNORE` or `MPI_STATUSES_IGNORE`.
    #[inline]
    pub fn ignores_status(self, pointer: u64) -> bool {
        pointer == u64::from(self == Self::Mpich)
    }

    /// `MPI_ANY_SOURCE`.
    pub fn any_source(self) -> i32 {
        if self == Self::Mpich { -2 } else { -1 }
    }

    /// `MPI_PROC_NULL`.
    pub fn proc_null(self) -> i32 {
        match self {
            Self::Mpich => -1,
            Self::Standard => -3,
            _ => -2,
        }
    }

    /// `MPI_IN_PLACE`.
    pub fn in_place(self) -> u64 {
        if self == Self::Mpich { u64::MAX } else { 1 }
    }

    /// Whether `lock_type` is `MPI_LOCK_EXCLUSIVE`.
    pub fn is_exclusive_lock(self, lock_type: i32) -> bool {
        lock_type
            == match self {
                Self::OpenMpi => 1,
                Self::Standard => 301,
                _ => 234,
            }
    }

    /// `MPI_COMM_TYPE_SHARED`.
    pub fn shared_memory_split(self) -> i32 {
        match self {
            Self::Mpich => 1,
            Self::Standard => 221,
            _ => 0,
        }
    }

    /// `MPI_COMM_WORLD`, `MPI_COMM_SELF` and `MPI_COMM_NULL`. Open MPI's are addresses, which `find` gives.
    pub fn communicators(self, find: impl Fn(&str) -> Option<u64>) -> Option<[u64; 3]> {
        match self {
            Self::Unknown => None,
            Self::OpenMpi => {
                Some([find("ompi_mpi_comm_world")?, find("ompi_mpi_comm_self")?, find("ompi_mpi_comm_null")?])
            }
            Self::Mpich => Some([0x4400_0000, 0x4400_0001, 0x0400_0000]),
            Self::Standard => Some([0x101, 0x102, 0x100]),
        }
    }

    /// The symbols of Open MPI's predefined datatypes, with their sizes.
    pub fn open_mpi_types() -> impl Iterator<Item = (String, u64)> {
        OPEN_MPI_TYPES
            .iter()
            .flat_map(|&(size, names)| names.split(' ').map(move |name| (format!("ompi_mpi_{name}"), size)))
    }

    /// The size of a predefined datatype whose handle is a constant.
    #[inline]
    pub fn predefined_size(self, handle: u64) -> Option<u64> {
        Some(match (self, handle) {
            (Self::Mpich, 0x4c00_0000..=0x4cff_ffff) => handle >> 8 & 0xff,
            (Self::Mpich, 0x8c00_0000..=0x8c00_0004) => [8, 12, 12, 6, 20][handle as usize & 7],
            (Self::Standard, 0x240..=0x26f | 0x2c0..=0x2ef) => 1 << (handle >> 3 & 7),
            (Self::Standard, 0x207 | 0x21e | 0x238 | 0x239) => 1,
            (Self::Standard, 0x208 | 0x20c) => 2,
            (Self::Standard, 0x209 | 0x20d | 0x210 | 0x218..=0x21a | 0x23c) => 4,
            (
                Self::Standard,
                0x201..=0x203 | 0x20a | 0x20b | 0x20e | 0x20f | 0x212..=0x214 | 0x21b | 0x21c,
            ) => 8,
            (Self::Standard, 0x216 | 0x217 | 0x21d | 0x220) => 16,
            (Self::Standard, 0x224 | 0x225) => 32,
            // The pairs of MPI_MINLOC and MPI_MAXLOC, in C and in Fortran.
            (Self::Standard, 0x228..=0x22d) => [8, 12, 12, 8, 6, 20][handle as usize & 7],
            (Self::Standard, 0x230..=0x232) => [8, 16, 8][handle as usize & 7],
            _ => return None,
        })
    }

    /// Reads the `index`-th status in `bytes`.
    #[inline]
    pub fn status(self, bytes: &[u8], index: usize) -> Option<Status> {
        let size = self.size_of(Item::Status);
        let bytes = bytes.get(index * size..(index + 1) * size)?;
        let int = |at: usize| bytes.get(at * 4..)?.first_chunk().map(|int| i32::from_ne_bytes(*int));
        let wide = |low: i32, high: u32| Some(u64::from(low as u32) | u64::from(high) << 32);
        Some(match self {
            Self::Unknown => return None,
            Self::OpenMpi => Status {
                source: int(0)?,
                tag: int(1)?,
                bytes: wide(int(4)?, int(5)? as u32),
                cancelled: Some(int(3)? != 0),
            },
            Self::Mpich => {
                let high = int(1)? as u32;
                Status {
                    source: int(2)?,
                    tag: int(3)?,
                    bytes: wide(int(0)?, high >> 1),
                    cancelled: Some(high & 1 != 0),
                }
            }
            Self::Standard => Status { source: int(0)?, tag: int(1)?, bytes: None, cancelled: None },
        })
    }
}

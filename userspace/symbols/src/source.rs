//! Bounded reads from a file that may change at any time.
//!
//! A mapping holds the file without a descriptor, but touching it would raise SIGBUS once someone truncates
//! the file. So the kernel copies out of it, and returns an error instead.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crate::Error;

/// The most that one read returns. A sparse file can claim any size at no cost to its owner.
pub(crate) const MAX_READ: u64 = 1 << 30;

/// Opens a regular file for reading. Anything else is refused before it is opened, because opening a FIFO
/// blocks and opening a device can act on it.
pub fn open_regular(path: impl AsRef<Path>) -> io::Result<File> {
    let handle = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)?;
    if !handle.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, Error::NotRegular));
    }
    // Non-blocking, or the holder of a lease on the file could keep us waiting.
    let again = format!("/proc/self/fd/{}", handle.as_raw_fd());
    OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(again)
}

/// The first bytes of a file, which hold its headers and build id.
const HEAD: u64 = 1024;

pub(crate) struct Source {
    backing: Backing,
    len: u64,
    head: Vec<u8>,
    pub modified: Option<std::time::SystemTime>,
}

enum Backing {
    Mapped(Mapping),
    /// Where the file system cannot map, or a sandbox forbids `process_vm_readv`.
    Open(File),
    Memory(Vec<u8>),
}

impl Backing {
    fn copy(&self, offset: u64, into: &mut [u8]) -> Option<()> {
        match self {
            Self::Mapped(mapping) => mapping.copy(offset as usize, into),
            Self::Open(file) => file.read_exact_at(into, offset).ok(),
            Self::Memory(bytes) => {
                bytes.get(offset as usize..)?.get(..into.len()).map(|it| into.copy_from_slice(it))
            }
        }
    }
}

struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    fn new(file: &File, len: usize) -> Option<Self> {
        // Shared, because the kernel plants uprobes' breakpoints in private mappings, executable or not.
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let address = unsafe {
            libc::mmap(std::ptr::null_mut(), len, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        (address != libc::MAP_FAILED).then(|| Self { address: address as usize, len })
    }

    fn copy(&self, offset: usize, into: &mut [u8]) -> Option<()> {
        offset.checked_add(into.len()).filter(|&end| end <= self.len)?;
        let from = libc::iovec { iov_base: (self.address + offset) as _, iov_len: into.len() };
        let to = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        // SAFETY: the kernel writes only to `into`, and checks the source itself.
        let copied = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) };
        if into.len() > HEAD as usize {
            // Otherwise the pages would count twice towards the recorder's memory.
            // SAFETY: the range is this mapping, to which no reference exists.
            unsafe { libc::madvise(self.address as _, self.len, libc::MADV_DONTNEED) };
        }
        (copied == into.len() as isize).then_some(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, to which no reference exists.
        unsafe { libc::munmap(self.address as _, self.len) };
    }
}

impl Source {
    pub fn file(file: File) -> Result<Self, Error> {
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(Error::NotRegular);
        }
        let len = metadata.len();
        let mut head = vec![0; len.min(HEAD) as usize];
        // A sparse file of terabytes would use up the address space.
        let mapping = (len <= 16 * MAX_READ).then(|| Mapping::new(&file, len as usize)).flatten();
        let backing = match mapping {
            Some(mapping) if mapping.copy(0, &mut head).is_some() => Backing::Mapped(mapping),
            _ => {
                file.read_exact_at(&mut head, 0)?;
                Backing::Open(file)
            }
        };
        Ok(Self { backing, len, head, modified: metadata.modified().ok() })
    }

    pub fn memory(bytes: Vec<u8>) -> Self {
        Self { len: bytes.len() as u64, backing: Backing::Memory(bytes), head: Vec::new(), modified: None }
    }

    /// Exactly `len` bytes, or nothing. A file that was overwritten with another gives nothing, since the new
    /// contents would be read through the old headers.
    pub fn read(&self, offset: u64, len: u64) -> Option<Vec<u8>> {
        let end = offset.checked_add(len).filter(|&end| end <= self.len && len <= MAX_READ)?;
        if let Some(bytes) = self.head.get(offset as usize..end as usize) {
            return Some(bytes.to_vec());
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len as usize).ok()?;
        bytes.resize(len as usize, 0);
        self.backing.copy(offset, &mut bytes)?;
        let head_now = &mut [0; HEAD as usize][..self.head.len()];
        self.backing.copy(0, head_now)?;
        (*head_now == self.head).then_some(bytes)
    }

    /// The checksum by which `.gnu_debuglink` knows its debug file.
    pub fn crc32(&self) -> Option<u32> {
        const STEP: u64 = 1 << 20;
        if self.len > 4 * MAX_READ {
            return None;
        }
        let mut hasher = crc32fast::Hasher::new();
        for offset in (0..self.len).step_by(STEP as usize) {
            hasher.update(&self.read(offset, STEP.min(self.len - offset))?);
        }
        Some(hasher.finalize())
    }
}

/// The NUL-terminated text at `offset`.
pub(crate) fn c_str(bytes: &[u8], offset: usize) -> Option<&str> {
    // The limit keeps a table of many names that never end from taking quadratic time.
    const LONGEST: usize = 8192;
    let rest = bytes.get(offset..)?;
    std::ffi::CStr::from_bytes_until_nul(&rest[..rest.len().min(LONGEST)]).ok()?.to_str().ok()
}

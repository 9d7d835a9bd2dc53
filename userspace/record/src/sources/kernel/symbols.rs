//! Asks the kernel for the names of its own functions.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, OwnedFd};

use libbpf_rs::{MapCore, MapFlags, MapHandle, libbpf_sys as sys};

/// A BPF program, and the map that it writes a name to.
pub struct KernelSymbols {
    pub(super) program: OwnedFd,
    pub(super) name: MapHandle,
}

impl KernelSymbols {
    /// The function that holds `address`. `None` if it has no name, since the address must not get out.
    pub fn function_at(&self, address: u64) -> Option<String> {
        let mut options = sys::bpf_test_run_opts {
            sz: size_of::<sys::bpf_test_run_opts>() as _,
            ctx_in: (&raw const address).cast(),
            ctx_size_in: size_of_val(&address) as u32,
            ..Default::default()
        };
        // SAFETY: the options state their own size and that of the one argument.
        (unsafe { sys::bpf_prog_test_run_opts(self.program.as_raw_fd(), &mut options) } == 0).then_some(())?;
        let bytes = self.name.lookup(&0u32.to_ne_bytes(), MapFlags::ANY).ok()??;
        let name = CStr::from_bytes_until_nul(&bytes).ok()?.to_str().ok()?;
        (!name.is_empty() && !name.starts_with("0x")).then(|| name.into())
    }
}

//! Measures what one call through uprobes costs, on a function of the recorder's own.

use std::hint::black_box;
use std::sync::Arc;

use weft_decode::Code;
use weft_proto::Nanos;
use weft_wire::layout::{MAX_FUNCTIONS, TRACED};

use super::{Uprobes, for_functions};
use crate::clock;
use crate::modules::code_mappings;
use crate::modules::{self, Modules};
use crate::sources::kernel::Kernel;

/// No table has this row, so the decoder drops its records.
pub const UNUSED_FUNCTION: u16 = MAX_FUNCTIONS as u16 - 1;
const BATCHES: usize = 9;
const CALLS: u64 = 20;

/// Starts with a push, as most library functions do. The kernel emulates that, and steps anything else.
#[inline(never)]
extern "C" fn probed(first: extern "C" fn() -> u64) -> u64 {
    first().wrapping_add(first())
}

extern "C" fn nothing() -> u64 {
    0
}

impl Uprobes {
    /// The median cost of an entry and its return.
    pub fn measure_cost(&mut self, kernel: &Kernel, modules: &mut Modules, code: &mut Code) -> Option<Nanos> {
        let (pid, address) = (std::process::id(), probed as *const () as u64);
        let mapping = code_mappings(pid).into_iter().find(|it| (it.start..it.end).contains(&address))?;
        let index = modules.load_mapped(code, pid, &mapping)?;
        let own = code.module(index);
        let function = (UNUSED_FUNCTION, own.elf.address_at(address - mapping.start + mapping.offset)?, 0);
        let file = Arc::new(modules::open_mapped(pid, &mapping)?);
        self.place(kernel, Some(pid), for_functions(index, own, file, [function].into_iter()), false).ok()?;
        kernel.flags().mark(pid, TRACED);
        let mut batches = [0; BATCHES].map(|_| {
            let start = clock::now();
            (0..CALLS).for_each(|_| {
                _ = black_box(black_box(probed as extern "C" fn(extern "C" fn() -> u64) -> u64)(black_box(
                    nothing,
                )))
            });
            (clock::now() - start) / CALLS
        });
        kernel.flags().unmark(pid);
        self.remove(pid, |_| true);
        batches.sort_unstable();
        Some(batches[BATCHES / 2])
    }
}

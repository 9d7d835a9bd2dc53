//! Walks the calling thread's own stack, to find where its return addresses lie.
//!
//! It reads only inside the stack and the loaded unwind tables, so a wrong table gives a short path. libgcc's
//! unwinder would follow such a table anywhere, or abort.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EndianSlice, LittleEndian, Operation, Register,
    RegisterRule, UnwindContext, UnwindContextStorage, UnwindExpression, UnwindSection, UnwindTableRow,
};

use crate::arch::{self, Caller};
use crate::loaded;

/// The most frames of a path.
pub const MAX_FRAMES: usize = 128;
const CACHED_RULES: usize = 128;

/// An address, as a register plus an offset.
#[derive(Clone, Copy, Default)]
enum Address {
    #[default]
    Unknown,
    Sp(i32),
    Fp(i32),
    Cfa(i32),
    /// The word at the frame pointer plus this: the frame of a function that realigns its stack.
    AtFp(i32),
}

/// How to get from a return address to its function's caller.
#[derive(Clone, Copy, Default)]
struct Rule {
    return_address: u64,
    cfa: Address,
    /// Where the caller's frame pointer is saved, if it is.
    saved_fp: Option<Address>,
    /// Where the next return address is. `None` at the start of a thread.
    saved_return: Option<Address>,
}

/// Keeps gimli off the heap.
struct Storage;

impl UnwindContextStorage<usize> for Storage {
    type Rules = [(Register, RegisterRule<usize>); 24];
    type Stack = [UnwindTableRow<usize, Self>; 3];
}

impl Rule {
    /// `header` is an `.eh_frame_hdr`, and `rest_from` gives the mapped bytes from an address on.
    #[inline(never)]
    fn read(address: u64, header: &[u8], rest_from: impl Fn(u64) -> Option<&'static [u8]>) -> Option<Self> {
        let bases = BaseAddresses::default().set_eh_frame_hdr(header.as_ptr() as u64);
        let index = EhFrameHdr::new(header, LittleEndian).parse(&bases, 8).ok()?;
        let start = index.eh_frame_ptr().direct().ok()?;
        let (bases, mut frames) = (bases.set_eh_frame(start), EhFrame::new(rest_from(start)?, LittleEndian));
        frames.set_vendor(arch::DWARF_VENDOR);
        let entry =
            index.table()?.fde_for_address(&frames, &bases, address, EhFrame::cie_from_offset).ok()?;
        let mut context = UnwindContext::<usize, Storage>::new_in();
        let row = entry.unwind_info_for_address(&frames, &bases, &mut context, address).ok()?;
        let by_register = |register: Register, offset: i64| match register.0 {
            arch::DWARF_SP => Some(Address::Sp(offset.try_into().ok()?)),
            arch::DWARF_FP => Some(Address::Fp(offset.try_into().ok()?)),
            _ => None,
        };
        let by_expression = |expression: UnwindExpression<usize>| {
            let mut steps = expression.get(&frames).ok()?.operations(entry.cie().encoding());
            let [first, second, third]: [Option<Operation<EndianSlice<_>>>; 3] =
                [steps.next().ok()?, steps.next().ok()?, steps.next().ok()?];
            let Operation::RegisterOffset { register, offset, .. } = first? else { return None };
            match (by_register(register, offset)?, second, third) {
                (address, None, None) => Some(address),
                (Address::Fp(offset), Some(Operation::Deref { .. }), None) => Some(Address::AtFp(offset)),
                _ => None,
            }
        };
        let cfa = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => by_register(register, offset),
            CfaRule::Expression(expression) => by_expression(expression),
        };
        let saved = |register| match row.register(register) {
            None | Some(RegisterRule::SameValue | RegisterRule::Undefined) => None,
            Some(RegisterRule::Offset(offset)) => {
                Some(offset.try_into().map_or(Address::Unknown, Address::Cfa))
            }
            Some(RegisterRule::Expression(expression)) => Some(by_expression(expression).unwrap_or_default()),
            Some(_) => Some(Address::Unknown),
        };
        let column = entry.cie().return_address_register();
        let is_first = row.register(column) == Some(RegisterRule::Undefined);
        let saved_return = (!is_first).then(|| saved(column).unwrap_or_default());
        let (cfa, saved_fp) = (cfa.unwrap_or_default(), saved(Register(arch::DWARF_FP)));
        (!entry.is_signal_trampoline()).then_some(Self { return_address: 0, cfa, saved_fp, saved_return })
    }

    fn find(return_address: u64) -> Self {
        let address = return_address.wrapping_sub(1);
        let read =
            |object: &loaded::Object| Self::read(address, object.unwind_index()?, |at| object.rest_from(at));
        let unknown = Self { saved_return: Some(Address::Unknown), ..Self::default() };
        Self { return_address, ..loaded::with_holder(address, read).flatten().unwrap_or(unknown) }
    }
}

/// One thread's unwinder.
pub struct Unwinder {
    stack: Range<u64>,
    rules: [Rule; CACHED_RULES],
}

impl Unwinder {
    /// For the thread whose stack is `stack`.
    pub fn new(stack: Range<u64>) -> Self {
        Self { stack, rules: [Rule::default(); CACHED_RULES] }
    }

    /// Code has been unloaded.
    pub fn forget_code(&mut self) {
        self.rules.fill(Rule::default());
    }

    /// Calls `found` with the place and value of each return address above `caller`'s. Returns whether it reached
    /// the start of the thread.
    pub fn walk(&mut self, caller: Caller, mut found: impl FnMut(u64, u64)) -> bool {
        let (mut ip, mut sp, mut fp) = (caller.site, caller.own_sp(), Some(caller.fp));
        if !self.stack.contains(&sp) {
            return false;
        }
        let readable = sp..self.stack.end.saturating_sub(7);
        let read = |place: u64| {
            // SAFETY: the word is in the live part of this thread's stack.
            (readable.contains(&place) && place.is_multiple_of(8))
                .then(|| unsafe { (place as *const u64).read_volatile() })
        };
        for _ in 1..MAX_FRAMES {
            let rule =
                &mut self.rules[(ip.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize % CACHED_RULES];
            if rule.return_address != ip || ip == 0 {
                *rule = Rule::find(ip);
            }
            let Some(saved_return) = rule.saved_return else { return true };
            let locate = |address, cfa: Option<u64>| match address {
                Address::Unknown => None,
                Address::Sp(offset) => sp.checked_add_signed(offset.into()),
                Address::Fp(offset) => fp?.checked_add_signed(offset.into()),
                Address::Cfa(offset) => cfa?.checked_add_signed(offset.into()),
                Address::AtFp(offset) => read(fp?.checked_add_signed(offset.into())?),
            };
            let cfa = locate(rule.cfa, None).filter(|cfa| *cfa > sp);
            let place = locate(saved_return, cfa);
            let (Some(cfa), Some(place), Some(value)) = (cfa, place, place.and_then(read)) else {
                return false;
            };
            found(place, value);
            fp = rule.saved_fp.map_or(fp, |saved| read(locate(saved, Some(cfa))?));
            (ip, sp) = (arch::code_address(value), cfa);
        }
        false
    }
}

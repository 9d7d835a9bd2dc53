//! Walks a copy of a stack by the files' unwind tables.
//!
//! It evaluates DWARF expressions and follows every preserved register, because vector code realigns its
//! stack, the lazy binder keeps its frame in `rbx`, and a signal handler has its caller in a `ucontext`.

use addr2line::gimli::{CfaRule, EvaluationResult, RegisterRule, UnwindContext, UnwindExpression, Value};
use object::LittleEndian as LE;
use rustc_hash::FxHashMap;

use crate::cfi::Rule;
use crate::elf::Section;
use crate::{AddressSpace, Elf, arch};

const MAX_FRAMES: usize = 512;
/// At some 300 bytes each.
const MAX_RULES: usize = 1 << 15;
/// The dynamic loader's entry code has no unwind table, and is shorter than this.
const ENTRY_CODE: u64 = 128;

/// Where a thread was.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    /// The instruction pointer.
    pub ip: u64,
    /// The stack pointer.
    pub sp: u64,
    /// The frame pointer register, whatever the code uses it for.
    pub fp: u64,
    /// The link register; ignored on x86-64.
    pub lr: u64,
}

/// Decoded unwind rules, by file and address. One cache serves all processes.
#[derive(Default)]
pub struct UnwindCache {
    rules: FxHashMap<(u64, u64), Option<Rule>>,
    context: UnwindContext<usize>,
}

impl UnwindCache {
    fn rule(&mut self, elf: &Elf, address: u64) -> Option<&Rule> {
        if self.rules.len() >= MAX_RULES {
            self.rules.clear();
        }
        let decode = || elf.cfi()?.rule(address, &mut self.context);
        self.rules.entry((elf.id, address)).or_insert_with(decode).as_ref()
    }
}

impl AddressSpace {
    /// Appends the frames of `stack`, which was copied from `regs.sp` upwards, to `out`: innermost first, and
    /// return addresses less one, so that they lie in their call. Returns whether it reached the start of the
    /// thread or program. Only the first address can lie outside the mapped files and the generated code.
    ///
    /// With `ip_is_return_address`, the registers are the caller's as they will be after a call returns.
    pub fn unwind(
        &mut self,
        cache: &mut UnwindCache,
        regs: Registers,
        ip_is_return_address: bool,
        stack: &[u8],
        out: &mut Vec<u64>,
    ) -> bool {
        let stack = Stack { start: regs.sp, bytes: stack };
        let mut frame = Frame::new(regs);
        let mut address = regs.ip.wrapping_sub(ip_is_return_address.into());
        let mut interrupted = !ip_is_return_address;
        let mut place = self.find(address);
        for _ in 0..MAX_FRAMES {
            out.push(address);
            let rule = place.and_then(|(_, elf, own)| Some((elf, cache.rule(elf, own)?)));
            let caller = match rule {
                Some((_, rule)) if rule.registers.contains(&(arch::RETURN, RegisterRule::Undefined)) => {
                    return true;
                }
                Some((elf, rule)) => frame.caller(elf, rule, &stack),
                None if place.is_some_and(|(_, elf, own)| is_entry_code(elf, own)) => return true,
                None if !interrupted && place.is_some_and(|(_, elf, own)| is_init_code(elf, own)) => {
                    frame.caller_of_init(&stack)
                }
                None => {
                    let leads_to_code =
                        |caller: &Frame| self.locate_code(caller.ip.wrapping_sub(1)).is_some();
                    let as_leaf = frame.caller_of_leaf(&stack).filter(|it| interrupted && leads_to_code(it));
                    let by_pointer = frame.caller_by_frame_pointer(&stack);
                    // Generated code mostly keeps a frame pointer, and may have any address at the top of its frame.
                    let is_generated = place.is_none() && self.locate_code(address).is_some();
                    by_pointer
                        .clone()
                        .filter(|it| is_generated && leads_to_code(it))
                        .or(as_leaf)
                        .or(by_pointer)
                }
            };
            let Some(caller) = caller else { return false };
            // Only a frame that has not made a call can be empty.
            if caller.sp() < frame.sp() || (caller.sp() == frame.sp() && !interrupted) {
                return false;
            }
            interrupted = rule.is_some_and(|(_, rule)| rule.signal);
            address = caller.ip.wrapping_sub((!interrupted).into());
            place = self.find(address);
            if place.is_none() && self.locate_code(address).is_none() {
                return false;
            }
            frame = caller;
        }
        false
    }
}

fn is_entry_code(elf: &Elf, address: u64) -> bool {
    elf.entry() != 0 && address.wrapping_sub(elf.entry()) < ENTRY_CODE && elf.path().contains("/ld-")
}

/// `_init` has no table. It is on the stack while the inline library looks at a new object.
fn is_init_code(elf: &Elf, address: u64) -> bool {
    let holds = |init: &Section| address.wrapping_sub(init.sh_addr.get(LE)) < init.sh_size.get(LE);
    !arch::LINK_REGISTER && elf.section(".init").is_some_and(holds)
}

struct Stack<'a> {
    start: u64,
    bytes: &'a [u8],
}

impl Stack<'_> {
    fn read(&self, address: u64) -> Option<u64> {
        let rest = self.bytes.get(address.checked_sub(self.start)? as usize..)?;
        rest.first_chunk().copied().map(u64::from_le_bytes)
    }
}

/// The registers of one frame, as far as they are known.
#[derive(Clone)]
struct Frame {
    ip: u64,
    values: [u64; arch::REGISTERS],
    known: u32,
}

impl Frame {
    fn new(regs: Registers) -> Self {
        let mut frame = Self { ip: regs.ip, values: [0; arch::REGISTERS], known: 0 };
        frame.set(arch::SP, Some(regs.sp));
        frame.set(arch::FP, Some(regs.fp));
        frame.set(arch::RETURN, Some(if arch::LINK_REGISTER { regs.lr } else { regs.ip }));
        frame
    }

    fn sp(&self) -> u64 {
        self.values[arch::SP]
    }

    fn get(&self, register: usize) -> Option<u64> {
        self.values.get(register).copied().filter(|_| self.known & 1 << register != 0)
    }

    fn set(&mut self, register: usize, value: Option<u64>) {
        self.values[register] = value.unwrap_or_default();
        self.known = self.known & !(1 << register) | u32::from(value.is_some()) << register;
    }

    fn caller(&self, elf: &Elf, rule: &Rule, stack: &Stack) -> Option<Self> {
        let evaluate = |expression, cfa| self.evaluate(elf, rule, expression, cfa, stack);
        let cfa = match &rule.cfa {
            CfaRule::RegisterAndOffset { register, offset } => {
                self.get(register.0.into())?.checked_add_signed(*offset)?
            }
            CfaRule::Expression(expression) => evaluate(expression, None)?,
        };
        let mut caller = Self { known: self.known & arch::PRESERVED, ..self.clone() };
        caller.set(arch::SP, Some(cfa));
        for (register, saved) in &rule.registers {
            // An epilogue's table still lists the slots that were popped; the value is back in its register.
            let popped = |slot| slot < self.sp() && (*register != arch::RETURN || arch::LINK_REGISTER);
            let load = |slot| if popped(slot) { self.get(*register) } else { stack.read(slot) };
            let value = match saved {
                RegisterRule::SameValue => self.get(*register),
                RegisterRule::Offset(offset) => load(cfa.wrapping_add_signed(*offset)),
                RegisterRule::ValOffset(offset) => Some(cfa.wrapping_add_signed(*offset)),
                RegisterRule::Register(other) => self.get(other.0.into()),
                RegisterRule::Expression(expression) => evaluate(expression, Some(cfa)).and_then(load),
                RegisterRule::ValExpression(expression) => evaluate(expression, Some(cfa)),
                _ => None,
            };
            caller.set(*register, value);
        }
        caller.ip = arch::code_address(caller.get(arch::RETURN)?);
        Some(caller)
    }

    /// For code without a table that has not touched the stack: a PLT stub, or a generated kernel.
    fn caller_of_leaf(&self, stack: &Stack) -> Option<Self> {
        let (ip, sp) = match arch::LINK_REGISTER {
            true => (self.get(arch::RETURN)?, self.sp()),
            false => (stack.read(self.sp())?, self.sp().checked_add(8)?),
        };
        Some(Self::new(Registers { ip: arch::code_address(ip), sp, fp: self.get(arch::FP)?, lr: 0 }))
    }

    /// On x86-64, `_init` only aligns the stack.
    fn caller_of_init(&self, stack: &Stack) -> Option<Self> {
        let mut entered = self.clone();
        entered.set(arch::SP, self.sp().checked_add(8));
        entered.caller_of_leaf(stack)
    }

    fn caller_by_frame_pointer(&self, stack: &Stack) -> Option<Self> {
        let record = self.get(arch::FP).filter(|&record| record >= self.sp())?;
        let sp = record.checked_add(16)?;
        let ip = arch::code_address(stack.read(record + 8)?);
        Some(Self::new(Registers { ip, sp, fp: stack.read(record)?, lr: 0 }))
    }

    fn evaluate(
        &self,
        elf: &Elf,
        rule: &Rule,
        expression: &UnwindExpression<usize>,
        cfa: Option<u64>,
        stack: &Stack,
    ) -> Option<u64> {
        let mut evaluation = expression.get(&elf.cfi()?.section()).ok()?.evaluation(rule.encoding);
        evaluation.set_max_iterations(64);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => return evaluation.value_result()?.to_u64(u64::MAX).ok(),
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(self.get(register.0.into())?))
                }
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    evaluation.resume_with_memory(Value::Generic(stack.read(address)?))
                }
                _ => return None,
            };
        }
    }
}

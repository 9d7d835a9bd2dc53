//! Finds the instruction that a timer's sample stands for, its kind, and the loop that holds it.
//!
//! An interrupt is taken once the oldest instruction has retired, so a sample lands after the one that stalled. After a
//! mispredicted branch, that is the first instruction of the right path, or none.

mod aarch64;
mod x86_64;

use std::ops::RangeInclusive;

use crate::Elf;

const MAX_FUNCTION_BYTES: u64 = 1 << 20;
/// A loop that only waits has at most this many instructions.
const LONGEST_SPIN: usize = 8;
/// How many backward branches around an instruction are tried as its loop's.
const LOOP_CANDIDATES: usize = 16;

/// What an instruction mostly waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Class {
    /// A call, a move, a slot on the stack, or anything unknown.
    #[default]
    Other,
    /// A load or a store.
    Memory,
    /// Arithmetic on one integer.
    Integer,
    /// Arithmetic on one floating-point number.
    Scalar,
    /// Arithmetic on a vector.
    Vector,
    /// A division or a square root.
    Division,
    /// A conditional or indirect branch.
    Branch,
    /// An atomic operation or a fence.
    Atomic,
    /// Any instruction of a loop that only waits for another thread.
    Spin,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Flow {
    #[default]
    Next,
    /// To this address, or on.
    Branch(u64),
    Jump(u64),
    /// A return or an indirect jump.
    Leave,
}

#[derive(Clone, Copy, Debug, Default)]
struct Decoded {
    address: u64,
    class: Class,
    /// The width of its floating-point or vector arithmetic, or 0. It is 64 for any scalar.
    bits: u32,
    flow: Flow,
    /// It takes a cycle or so, and touches no memory.
    is_cheap: bool,
    /// It only loads, compares, branches or pauses.
    is_passive: bool,
    /// Masks of the registers that make its address, and that it loads.
    addressed_by: u32,
    loads: u32,
}

impl Decoded {
    fn target(&self) -> Option<u64> {
        match self.flow {
            Flow::Branch(target) | Flow::Jump(target) => Some(target),
            Flow::Next | Flow::Leave => None,
        }
    }

    fn falls_through(&self) -> bool {
        matches!(self.flow, Flow::Next | Flow::Branch(_))
    }
}

/// What a sample stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stall {
    /// The instruction's address.
    pub address: u64,
    /// Its kind.
    pub class: Class,
    /// The address of the branch that closes its innermost loop, if it is in one.
    pub loop_branch: Option<u64>,
    /// The widest floating-point or vector arithmetic in that loop, or else its own: 64 if scalar, and 0 if there is none.
    pub vector_bits: u32,
}

/// One function's instructions.
pub struct Function {
    code: Vec<Decoded>,
    /// Each direct branch's target and own index, sorted.
    branches: Vec<(usize, usize)>,
}

impl Function {
    /// Decodes the function that holds `address`, as the unwind table bounds it.
    pub fn at(elf: &Elf, address: u64) -> Option<Self> {
        let range = elf.cfi()?.function(address).filter(|it| it.end - it.start <= MAX_FUNCTION_BYTES)?;
        let decode = if cfg!(target_arch = "aarch64") { aarch64::decode } else { x86_64::decode };
        // `Elf::code` would keep the whole segment of a large function.
        let code = elf.source.read(elf.file_offset(range.start)?, range.end - range.start)?;
        Some(Self::new(decode(&code, range.start)))
    }

    fn new(code: Vec<Decoded>) -> Self {
        let mut function = Self { code, branches: Vec::new() };
        let edge = |(index, it): (usize, &Decoded)| Some((function.index_of(it.target()?)?, index));
        function.branches = Vec::from_iter(function.code.iter().enumerate().filter_map(edge));
        function.branches.sort_unstable();
        function
    }

    fn index_of(&self, address: u64) -> Option<usize> {
        self.code.binary_search_by_key(&address, |it| it.address).ok()
    }

    /// The branches that lead to the instruction `index`.
    fn sources(&self, index: usize) -> impl Iterator<Item = usize> {
        let first = self.branches.partition_point(|(target, _)| *target < index);
        self.branches[first..]
            .iter()
            .take_while(move |(target, _)| *target == index)
            .map(|(_, source)| *source)
    }

    /// The conditional branch of which `index` is one outcome. The way round a loop of one block is well predicted.
    fn deciding_branch(&self, index: usize) -> Option<usize> {
        let is_conditional = |source: &usize| matches!(self.code[*source].flow, Flow::Branch(_));
        let closes_block = |source: usize| {
            source >= index && self.code[index..source].iter().all(|it| it.flow == Flow::Next)
        };
        let taken = self.sources(index).filter(|&source| !closes_block(source));
        index.checked_sub(1).into_iter().chain(taken).find(is_conditional)
    }

    /// The instruction that ran before `index`, where a loop's way back counts before the way in.
    fn predecessor(&self, index: usize) -> Option<usize> {
        let before = index.checked_sub(1).filter(|&before| self.code[before].falls_through());
        self.sources(index).find(|&source| source >= index).or(before).or_else(|| self.sources(index).next())
    }

    fn stalled(&self, index: usize) -> usize {
        if let Some(branch) = self.deciding_branch(index) {
            return branch;
        }
        let Some(before) = self.predecessor(index) else { return index };
        if self.code[before].target().is_some() {
            // A loop's last instructions retire together with the slow one before them.
            let last = (0..before).rev().take(3).take_while(|&at| self.code[at].flow == Flow::Next);
            return last.clone().find(|&at| !self.code[at].is_cheap).or(last.max()).unwrap_or(before);
        }
        self.deciding_branch(before).filter(|_| self.code[before].is_cheap).unwrap_or(before)
    }

    /// Which instructions of `span` can be reached from its start without leaving it.
    fn reached(&self, span: &RangeInclusive<usize>) -> Vec<bool> {
        let (start, mut reached) = (*span.start(), vec![true]);
        for index in span.clone().skip(1) {
            let is_reached = |source: usize| (start..index).contains(&source) && reached[source - start];
            let by_falling = self.code[index - 1].falls_through() && is_reached(index - 1);
            reached.push(by_falling || self.sources(index).any(is_reached));
        }
        reached
    }

    /// The instructions of the innermost loop around `index`, which end with its backward branch. A jump back from
    /// code that the compiler has moved out of line is no loop.
    fn loop_around(&self, index: usize) -> Option<Vec<&Decoded>> {
        let spans = self.branches.iter().map(|&(target, source)| target..=source);
        let mut spans = Vec::from_iter(spans.filter(|span| span.contains(&index)));
        spans.sort_by_key(|span| span.end() - span.start());
        spans.into_iter().take(LOOP_CANDIDATES).find_map(|span| {
            let reached = self.reached(&span);
            (reached[index - span.start()] && reached.last() == Some(&true))
                .then(|| self.code[span].iter().zip(reached).filter(|it| it.1).map(|it| it.0).collect())
        })
    }

    /// What a sample at `address` stands for. `None` if no instruction of this function starts there.
    pub fn stall(&self, address: u64) -> Option<Stall> {
        let index = self.stalled(self.index_of(address)?);
        let (own, body) = (self.code[index], self.loop_around(index).unwrap_or_default());
        let mask = |registers: fn(&Decoded) -> u32| body.iter().fold(0, |mask, it| mask | registers(it));
        let follows_pointers = mask(|it| it.addressed_by) & mask(|it| it.loads) != 0;
        let is_short = (1..=LONGEST_SPIN).contains(&body.len());
        let is_idle = body.iter().all(|it| it.is_passive) && !follows_pointers;
        let spins = is_short && (is_idle || body.iter().any(|it| it.class == Class::Spin));
        Some(Stall {
            address: own.address,
            class: if spins { Class::Spin } else { own.class },
            loop_branch: body.last().map(|it| it.address),
            vector_bits: body.iter().map(|it| it.bits).max().unwrap_or(own.bits),
        })
    }
}

#[cfg(test)]
mod tests;

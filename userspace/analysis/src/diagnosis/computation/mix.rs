//! Estimates what bounds some code, from the kinds of instruction that its samples stand for.

use weft_proto::schema::InstructionClass as Class;
use weft_proto::{Definitions, StackId};

use crate::diagnosis::activity::ratio;
use crate::summary::Instructions;

/// Fewer samples than this give no estimate.
const LEAST_SAMPLES: u64 = 10;

const KERNEL: &str = "kernel";

const CLASSES: [(Class, &str); 9] = [
    (Class::Other, "other"),
    (Class::Memory, "memory"),
    (Class::Integer, "integer"),
    (Class::Scalar, "scalar"),
    (Class::Vector, "vector"),
    (Class::Division, "division"),
    (Class::Branch, "branch"),
    (Class::Atomic, "atomic"),
    (Class::Spin, "spin"),
];

const BOUNDS: [(&str, &[Class]); 3] = [
    ("memory", &[Class::Memory, Class::Atomic]),
    ("arithmetic", &[Class::Integer, Class::Scalar, Class::Vector, Class::Division]),
    ("branch", &[Class::Branch]),
];

/// Samples by the class of their instruction. Those with none count as `Other`.
#[derive(Clone, Default)]
pub(crate) struct Mix {
    samples: [u64; CLASSES.len()],
    /// Those in the kernel and in no system call, which mostly means a page fault.
    in_kernel: u64,
    /// Those in loops with floating-point or vector arithmetic, by its width from 64 to 512 bits.
    by_width: [u64; 4],
}

impl Mix {
    /// Adds `count` samples of `stack`, of which `in_kernel` were there.
    pub fn add(&mut self, stack: StackId, (count, in_kernel): (u64, u64), definitions: &Definitions) {
        let instruction = definitions.instructions.get(&definitions.stacks[stack].frame_id());
        let own = count - in_kernel;
        self.in_kernel += in_kernel;
        self.samples[instruction.map_or(Class::Other, |it| it.class()) as usize] += own;
        let width = instruction.and_then(|it| (it.vector_bits / 64).checked_ilog2());
        width.and_then(|width| self.by_width.get_mut(width as usize)).into_iter().for_each(|sum| *sum += own);
    }

    fn total(&self) -> u64 {
        self.samples.iter().sum::<u64>() + self.in_kernel
    }

    fn sum(&self, classes: &[Class]) -> u64 {
        classes.iter().map(|&class| self.samples[class as usize]).sum()
    }

    /// The bound that more than half the samples have, with its classes.
    fn majority(&self) -> Option<(&'static str, &'static [Class])> {
        let spin = ("", &[Class::Spin][..]);
        let has_most = |(_, classes): &(_, &[Class])| 2 * self.sum(classes) > self.total();
        BOUNDS.into_iter().chain([spin]).find(has_most).filter(|_| self.total() >= LEAST_SAMPLES)
    }

    /// Code that only waits has none.
    pub fn bound(&self) -> Option<String> {
        self.majority().map(|(name, _)| name.to_owned()).filter(|name| !name.is_empty())
    }

    pub fn instructions(&self) -> Option<Instructions> {
        let total = Some(self.total())
            .filter(|&total| total >= LEAST_SAMPLES && total > self.sum(&[Class::Other]))?;
        let largest =
            self.majority().and_then(|(_, classes)| classes.iter().max_by_key(|&&class| self.sum(&[class])));
        let shares =
            CLASSES.into_iter().map(|(class, name)| (name.to_owned(), ratio(self.sum(&[class]), total)));
        let shares = shares.chain([(KERNEL.into(), ratio(self.in_kernel, total))]);
        Some(Instructions {
            limit: largest
                .map(|&class| CLASSES[class as usize].1)
                .or((2 * self.in_kernel > total).then_some(KERNEL))
                .map(String::from),
            vector_bits: (0..)
                .zip(self.by_width)
                .find(|(_, samples)| 2 * samples > total)
                .map(|(width, _)| 64 << width),
            shares: shares.filter(|(_, share)| *share > 0.0).collect(),
        })
    }
}

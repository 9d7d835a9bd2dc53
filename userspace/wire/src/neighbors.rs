//! A communicator's topology, as far as its neighbourhood collectives depend on it.

use weft_apis::Arg;

use crate::mpi::{Collective, CollectiveArgs, UNKNOWN_BYTES};

/// The neighbours of one member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Neighbors {
    /// For each direction of each dimension, whether a process is there.
    Grid(Vec<bool>),
    /// How many it receives from and sends to.
    #[allow(missing_docs)]
    Graph { sources: u32, destinations: u32 },
}

impl Neighbors {
    /// Those of `rank` in a grid with these `axes`, each with its length and whether it is periodic.
    pub fn in_grid(axes: &[(i32, bool)], mut rank: i32) -> Option<Self> {
        let mut are_there = Vec::new();
        for &(length, is_periodic) in axes.iter().rev() {
            let coordinate = rank.checked_rem(length)?;
            are_there.extend([is_periodic || coordinate + 1 < length, is_periodic || coordinate > 0]);
            rank /= length;
        }
        are_there.reverse();
        Some(Self::Grid(are_there))
    }

    /// The ranks next to `rank` in a grid with these `axes`.
    pub fn ranks_in_grid(axes: &[(i32, bool)], rank: i32) -> Vec<i32> {
        let (mut ranks, mut stride) = (Vec::new(), 1_i32);
        for &(length, is_periodic) in axes.iter().rev().take_while(|(length, _)| *length > 0) {
            let own = rank / stride % length;
            let beside = [own - 1, own + 1].into_iter().filter(|at| is_periodic || (0..length).contains(at));
            ranks.extend(
                beside.map(|at| rank.wrapping_add((at.rem_euclid(length) - own).wrapping_mul(stride))),
            );
            stride = stride.saturating_mul(length);
        }
        ranks
    }

    /// Fills in the bytes of a neighbourhood collective. `entry` is as in [`Collective::add_arrays`].
    pub fn add_bytes(
        &self,
        collective: &mut Collective,
        args: CollectiveArgs,
        mut entry: impl FnMut(Arg, usize) -> Option<u64>,
    ) {
        let (sources, destinations) = match self {
            Self::Grid(are_there) => (are_there.len(), are_there.len()),
            Self::Graph { sources, destinations } => (*sources as usize, *destinations as usize),
        };
        let is_there = |index: &usize| !matches!(self, Self::Grid(are_there) if !are_there[*index]);
        let mut sum = |each: Option<u64>, array, length| {
            let add = |sum: u64, index| sum.checked_add(each.or_else(|| entry(array, index))?);
            (0..length).filter(is_there).try_fold(0, add).unwrap_or(UNKNOWN_BYTES)
        };
        collective.sent = sum(args.send.0, Arg::Counts, destinations);
        collective.received = sum(args.receive.0, Arg::RecvCounts, sources);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_moves_across_the_edge_of_a_grid() {
        let corner = Neighbors::in_grid(&[(2, false), (3, true), (4, false)], 3).unwrap();
        assert_eq!(corner, Neighbors::Grid(vec![false, true, true, true, true, false]));
        assert_eq!(Neighbors::ranks_in_grid(&[(2, false), (3, true), (4, false)], 3), [2, 11, 7, 15]);
        let args = CollectiveArgs { send: (Some(8), false), receive: (None, false), root: None };
        let mut collective = Collective::CONSTRUCTOR;
        corner.add_bytes(&mut collective, args, |_, index| Some(1 << index));
        assert_eq!((collective.sent, collective.received), (32, 0b011110));
    }
}

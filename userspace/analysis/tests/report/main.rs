//! Small traces written by hand, and the exact figures that they must give.

mod actions;
mod causes;
mod gaps;
mod invariants;
mod properties;
mod rules;
mod sketch;
mod waits;

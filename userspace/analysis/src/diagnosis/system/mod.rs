//! What any program has, whatever its libraries: sleeps, files, and a machine that it shares.

pub(crate) mod files;
pub(crate) mod machine;
pub(crate) mod sleeps;

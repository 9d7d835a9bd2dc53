//! What the recorder and the cluster code both need of the machine: `/proc`, the user behind `sudo`, and the errors
//! that a refusal leads to.

mod error;
pub mod procfs;
pub mod user;

pub use error::Error;

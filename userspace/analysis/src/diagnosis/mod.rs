//! Says where a job's time went and why. [`sums`] adds up the model's calls, waits and samples, [`delays`] traces
//! each wait to its cause, [`findings`] picks the symptoms that matter, and [`actions`] says what to do about them.

pub(crate) mod actions;
pub(crate) mod activity;
pub(crate) mod analyser;
pub(crate) mod call_tree;
pub(crate) mod callers;
pub(crate) mod computation;
pub(crate) mod delays;
pub(crate) mod devices;
pub(crate) mod draft;
pub(crate) mod efficiency;
pub(crate) mod ending;
pub(crate) mod eviction;
pub(crate) mod evidence;
pub(crate) mod findings;
pub(crate) mod folded;
pub(crate) mod history;
pub(crate) mod jobs;
pub(crate) mod naming;
pub(crate) mod noise;
pub(crate) mod overhead;
pub(crate) mod paths;
pub(crate) mod profile;
pub(crate) mod quality;
pub(crate) mod rows;
pub(crate) mod sums;
pub(crate) mod system;
pub(crate) mod tallies;
pub(crate) mod usage;
pub(crate) mod work;

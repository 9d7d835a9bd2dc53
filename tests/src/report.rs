//! Questions to the JSON report. It stays untyped, so that tests hold its keys to their spelling.

use std::collections::BTreeMap;
use std::ops::Deref;

use serde_json::Value;

/// Reads a JSON object's fields, and panics with the object if one is missing.
pub trait Fields {
    /// A whole number.
    fn int(&self, key: &str) -> u64;
    /// Any number.
    fn float(&self, key: &str) -> f64;
    /// A string.
    fn text(&self, key: &str) -> &str;
    /// An array.
    fn rows(&self, key: &str) -> &[Value];
}

impl Fields for Value {
    #[track_caller]
    fn int(&self, key: &str) -> u64 {
        expect(self[key].as_u64(), key, self)
    }

    #[track_caller]
    fn float(&self, key: &str) -> f64 {
        expect(self[key].as_f64(), key, self)
    }

    #[track_caller]
    fn text(&self, key: &str) -> &str {
        expect(self[key].as_str(), key, self)
    }

    #[track_caller]
    fn rows(&self, key: &str) -> &[Value] {
        expect(self[key].as_array().map(Vec::as_slice), key, self)
    }
}

#[track_caller]
fn expect<T>(found: Option<T>, key: &str, object: &Value) -> T {
    let Some(found) = found else { panic!("no {key} of the expected type in {:.2000}", object.to_string()) };
    found
}

/// Asserts that `measured` is within `tolerance`, a share, of `expected`. `--nocapture` shows the error.
#[track_caller]
pub fn assert_close(what: &str, measured: f64, expected: f64, tolerance: f64) {
    let line =
        format!("{what}: {measured} against {expected} ({:+.2}%)", 100.0 * (measured / expected - 1.0));
    assert!((measured - expected).abs() <= tolerance * expected.abs(), "{line}");
    println!("{line}");
}

/// The output of `weft report --format json`.
#[derive(Clone, Debug)]
pub struct Report(pub Value);

impl Deref for Report {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl Report {
    /// Asserts that nothing was lost, thinned or left unmatched.
    #[track_caller]
    pub fn assert_complete(&self) {
        let quality = &self["quality"];
        assert!(quality["complete"] == true && quality["unmatched_messages"] == 0, "{quality:#}");
    }

    /// Asserts that it is not called complete, and lists `pid` with a reason that contains `cause`.
    #[track_caller]
    pub fn assert_unrecorded(&self, pid: u64, cause: &str) {
        let quality = &self["quality"];
        let mut own = quality.rows("unrecorded").iter().filter(|row| row["pid"] == pid);
        assert!(own.any(|row| row.text("reason").contains(cause)), "pid {pid}, {cause}: {quality:#}");
        assert_eq!(quality["complete"], false);
    }

    /// The row of `processes` with this pid.
    #[track_caller]
    pub fn process(&self, pid: u64) -> &Value {
        expect(self.rows("processes").iter().find(|row| row["pid"] == pid), "such pid", &self["processes"])
    }

    /// The row of `processes` with this rank.
    #[track_caller]
    pub fn rank(&self, rank: u64) -> &Value {
        expect(self.rows("processes").iter().find(|row| row["rank"] == rank), "such rank", &self["processes"])
    }

    /// How often all processes called `name`.
    pub fn count(&self, name: &str) -> u64 {
        self.rows("calls").iter().filter(|row| row["name"] == name).map(|row| row.int("count")).sum()
    }

    /// How often one process called each function of `api`.
    pub fn counts(&self, pid: u64, api: &str) -> BTreeMap<String, u64> {
        let rows = self.rows("calls").iter().filter(|row| row["pid"] == pid && row["api"] == api);
        rows.map(|row| (row.text("name").to_owned(), row.int("count"))).collect()
    }

    /// The number of messages and their bytes, by sender and receiver.
    pub fn messages(&self) -> BTreeMap<(u64, u64), (u64, u64)> {
        self.rows("messages").iter().map(message).collect()
    }
}

pub(crate) fn message(row: &Value) -> ((u64, u64), (u64, u64)) {
    ((row.int("from"), row.int("to")), (row.int("count"), row.int("bytes")))
}

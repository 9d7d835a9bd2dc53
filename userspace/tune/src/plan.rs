//! The plan file: a thread count for each parallel region, in TOML that people edit.
//!
//! Every later release must read every version. So only what applying a plan needs is a key, and the rest is
//! comments. A new key needs a new version, because unknown keys are refused as typos.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::PathBuf;

use serde::Deserialize;
use toml::{Spanned, Value};

use crate::toml_fault;

/// Version 2 adds the program's `threads`. A plan without them is written as version 1.
const NEWEST_VERSION: i64 = 2;

/// All that a plan file holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlanFile {
    /// The program's `OMP_NUM_THREADS`, or `None` to leave it alone.
    pub threads: Option<u32>,
    /// Its regions.
    pub plan: Plan,
}

/// Thread counts for a program's regions.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// Comment lines for the top of the file. They are not read back.
    pub notes: Vec<String>,
    /// The executables and libraries that hold regions.
    pub modules: Vec<PlanModule>,
}

/// One build of an executable or library.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlanModule {
    /// Where it was when tuned.
    pub path: PathBuf,
    /// Its build id, in lower case.
    pub build_id: String,
    /// Its regions.
    pub regions: Vec<PlanRegion>,
}

/// One parallel region.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlanRegion {
    /// Comment lines to put above it. They are not read back.
    pub notes: Vec<String>,
    /// Its outlined function's address in the module.
    pub address: u64,
    /// Its team size, or `None` to leave it alone.
    pub threads: Option<u32>,
    /// The line that its address was read from. It is not written.
    pub line: usize,
}

/// What is wrong with a plan, and where.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct PlanError {
    /// Counted from 1.
    pub line: usize,
    /// The cause, with the fix where that is not plain.
    pub cause: String,
}

#[derive(Deserialize)]
struct Versioned {
    version: Option<Spanned<Value>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: Option<Value>,
    threads: Option<Spanned<Value>>,
    #[serde(default)]
    module: Vec<Module>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Module {
    path: PathBuf,
    build_id: Spanned<String>,
    #[serde(default)]
    region: Vec<Region>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Region {
    address: Spanned<u64>,
    threads: Spanned<Value>,
}

/// The text of a file as an editor may have saved it: in UTF-8 or UTF-16, with any line ending.
fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into(),
    };
    text.replace("\r\n", "\n").replace('\r', "\n")
}

fn without_controls(text: &str) -> String {
    text.replace(char::is_control, " ")
}

impl Plan {
    /// Reads the regions of a plan file.
    pub fn parse(bytes: &[u8]) -> Result<Self, PlanError> {
        PlanFile::parse(bytes).map(|file| file.plan)
    }

    /// The text of a file with these regions.
    pub fn to_toml(&self) -> String {
        PlanFile { threads: None, plan: self.clone() }.to_toml()
    }
}

impl PlanFile {
    /// Reads a plan file.
    pub fn parse(bytes: &[u8]) -> Result<Self, PlanError> {
        let text = decode(bytes);
        let line = |offset: usize| 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        let at = |offset, cause: &str| PlanError { line: line(offset), cause: without_controls(cause) };
        let invalid = |error| {
            let (offset, cause) = toml_fault::explain(&text, &error);
            at(offset, &cause)
        };

        // A newer plan has keys that would read as typos, so the version comes first.
        let version = toml::from_str::<Versioned>(&text).map_err(invalid)?.version;
        let is_known = |it: &&Spanned<Value>| matches!(it.get_ref(), Value::Integer(1..=NEWEST_VERSION));
        if let Some(version) = version.as_ref().filter(|version| !is_known(version)) {
            let cause = match version.get_ref() {
                Value::Integer(newer) if *newer > NEWEST_VERSION => {
                    format!("this plan has version {newer}, which a newer weft wrote; upgrade, or tune again")
                }
                _ => format!("this is not a version of the plan format; write `version = {NEWEST_VERSION}`"),
            };
            return Err(at(version.span().start, &cause));
        }
        let file: File = toml::from_str(&text).map_err(invalid)?;
        if version.is_none() {
            return Err(at(0, "a plan starts with `version = 1`; `weft tune` writes one"));
        }

        let count = |threads: Spanned<Value>| match threads.get_ref() {
            Value::Integer(count @ 1..=65_535) => Ok(Some(*count as u32)),
            Value::String(word) if word.eq_ignore_ascii_case("default") => Ok(None),
            _ => Err(at(
                threads.span().start,
                "threads is a whole number from 1 to 65535, unquoted, or \"default\"",
            )),
        };
        let mut plan = Plan::default();
        for module in file.module {
            let (start, build_id) = (module.build_id.span().start, module.build_id.get_ref().to_lowercase());
            let digits = build_id.strip_prefix("content-").unwrap_or(&build_id);
            if digits.is_empty() || !digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
                return Err(at(start, "this is not a build id; `readelf -n FILE` prints a file's"));
            }
            if plan.modules.iter().any(|other| other.build_id == build_id) {
                return Err(at(start, "this build is listed twice; put its regions under one [[module]]"));
            }
            let (mut regions, mut addresses) = (Vec::new(), BTreeSet::new());
            for Region { address, threads } in module.region {
                if !addresses.insert(*address.get_ref()) {
                    return Err(at(address.span().start, "this region is listed twice; remove one"));
                }
                let (line, address) = (line(address.span().start), address.into_inner());
                regions.push(PlanRegion { notes: Vec::new(), address, threads: count(threads)?, line });
            }
            plan.modules.push(PlanModule { path: module.path, build_id, regions });
        }
        Ok(Self { threads: file.threads.map_or(Ok(None), count)?, plan })
    }

    /// The text of the file.
    pub fn to_toml(&self) -> String {
        let comments = |notes: &[String]| -> String {
            notes.iter().map(|note| format!("# {}\n", without_controls(note))).collect()
        };
        let mut text = comments(&self.plan.notes);
        text +=
            &self.threads.map_or("version = 1\n".into(), |count| format!("version = 2\nthreads = {count}\n"));
        for module in &self.plan.modules {
            let path = Value::from(&*module.path.to_string_lossy());
            let _ = write!(text, "\n[[module]]\npath = {path}\nbuild_id = \"{}\"\n", module.build_id);
            for PlanRegion { notes, address, threads, .. } in &module.regions {
                let (notes, threads) = (comments(notes), threads.map_or("default".into(), Value::from));
                let _ =
                    write!(text, "\n{notes}[[module.region]]\naddress = {address:#x}\nthreads = {threads}\n");
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A plan as the first release wrote it. It must stay readable.
    const VERSION_1: &str = r#"# Tuned for time.
version = 1

[[module]]
path = "/opt/my app"
build_id = "0a1b"

# count (app.c:12)
[[module.region]]
address = 0x11f0
threads = 1

[[module.region]]
address = 0x1300
threads = "default"
"#;

    fn plan() -> Plan {
        let region = |address, threads, line| PlanRegion { notes: Vec::new(), address, threads, line };
        let regions = vec![region(0x11f0, Some(1), 10), region(0x1300, None, 14)];
        let module = PlanModule { path: "/opt/my app".into(), build_id: "0a1b".into(), regions };
        Plan { notes: Vec::new(), modules: vec![module] }
    }

    #[test]
    fn writes_version_1_with_names_kept_in_their_comments() {
        let mut plan = plan();
        plan.notes.push("Tuned for time.".into());
        plan.modules[0].regions[0].notes.push("count\n(app.c:12)".into());
        assert_eq!(plan.to_toml(), VERSION_1);
    }

    #[test]
    fn a_count_for_the_program_is_version_2() {
        let file = PlanFile { threads: Some(3), plan: Plan::default() };
        assert_eq!(file.to_toml(), "version = 2\nthreads = 3\n");
        assert_eq!(PlanFile::parse(file.to_toml().as_bytes()), Ok(file));
    }

    #[test]
    fn reads_what_editors_save() {
        let wide = format!("\u{feff}{VERSION_1}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [
            VERSION_1.into(),
            format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n")).into(),
            VERSION_1.replace('\n', "\r").into(),
            VERSION_1.replace("threads = 1", "\tthreads=1 # was 2").replace("0a1b", "0A1B").into(),
            [b"# caf\xe9 ", VERSION_1.as_bytes()].concat(),
            wide,
        ] {
            assert_eq!(Plan::parse(&bytes), Ok(plan()));
        }
    }

    #[test]
    fn a_mistake_gets_its_line_and_cause() {
        for (from, to, line, cause) in [
            ("threads = 1", "thread = 1", 11, "unknown field `thread`, expected `address` or `threads`"),
            ("threads = 1", "threads = 0", 11, "from 1 to 65535"),
            ("threads = 1", "threads = 1.5", 11, "whole number"),
            ("threads = 1", "threads = default", 11, "quoted"),
            ("threads = 1", "", 9, "missing field `threads`"),
            ("0x1300", "0x11f0", 14, "listed twice"),
            ("0x11f0", "11f0", 10, "write address = 0x11f0"),
            ("0x11f0", "11e0", 10, "write address = 0x11e0"),
            ("0x11f0", "0000000000001190", 10, "write address = 0x1190"),
            ("0x11f0", "\"0x11F0\"", 10, "write address = 0x11f0"),
            ("[[module]]", "[module]", 4, "write [[module]]"),
            ("[[module.region]]", "[module.region]", 13, "write [[module.region]]"),
            ("0a1b", "0a/b", 6, "not a build id"),
            ("version = 1", "version = 3\nplaces = 4", 2, "a newer weft"),
            ("version = 1", "version = 2\nthreads = 0", 3, "from 1 to 65535"),
            ("version = 1", "verison = 1", 2, "unknown field `verison`"),
            ("version = 1", "", 1, "starts with `version = 1`"),
        ] {
            let error =
                Plan::parse(VERSION_1.replace(from, to).replace('\n', "\r\n").as_bytes()).unwrap_err();
            assert!(error.line == line && error.cause.contains(cause), "{to}: {error}");
        }
    }
}

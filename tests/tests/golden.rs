//! Recordings of real jobs, each with the report that the release which made it gave.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use weft_tests::*;

/// Asserts that `now` has all that `then` had. Objects may have gained keys.
fn assert_includes(now: &Value, then: &Value, place: &str) {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            for (key, then) in then {
                let place = format!("{place}.{key}");
                assert_includes(now.get(key).unwrap_or_else(|| panic!("{place} is gone")), then, &place);
            }
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            for (index, (now, then)) in now.iter().zip(then).enumerate() {
                assert_includes(now, then, &format!("{place}[{index}]"));
            }
        }
        _ => assert_eq!(now, then, "{place}"),
    }
}

/// Takes out of an earlier report of `job` what was wrong in it.
fn correct(report: &mut Value, job: &str) {
    // A system call's bytes were never known.
    let calls = report["calls"].as_array_mut().unwrap().iter_mut();
    calls.filter(|row| row["api"] == "syscall").for_each(|row| row["bytes"] = Value::Null);
    // A wait at the edge of a region was at the call of the runtime, which the compiler may put on any line. A summary
    // has only what its recorder wrote.
    let regions = report["regions"].clone();
    let waits = report["waits"].as_array_mut().unwrap().iter_mut();
    for wait in waits.filter(|row| row["call"] == "GOMP_parallel" && job != "no-trace") {
        let sites = regions.as_array().unwrap().iter().map(|region| &region["site"]);
        let line = wait["site"].int("line");
        wait["site"] = sites.min_by_key(|site| site.int("line").abs_diff(line)).unwrap().clone();
    }
}

/// The count, time and ranks of `report`'s waits by kind, call and site. A site has a row for each path to it.
fn waits_by_site(report: &Value) -> BTreeMap<String, (u64, u64, BTreeSet<String>)> {
    let mut sites = BTreeMap::<_, (u64, u64, BTreeSet<_>)>::new();
    for row in report.rows("waits") {
        let sums = sites.entry(format!("{} {} {}", row["kind"], row["call"], row["site"])).or_default();
        (sums.0, sums.1) = (sums.0 + row.int("count"), sums.1 + row.int("total_ns"));
        sums.2.extend(row.rows("ranks").iter().map(Value::to_string));
    }
    sites
}

#[test]
fn earlier_recordings_give_the_same_calls_messages_commands_and_waits() {
    let lab = Lab::new();
    let jobs =
        [("mpi", "messages"), ("openmp", "waits"), ("opencl", "device_commands"), ("no-trace", "waits")];
    for format in ["jobs-2", "jobs-3"] {
        for (job, main_table) in jobs {
            let path = root().join("tests/golden").join(format).join(job);
            let mut then: Value =
                serde_json::from_slice(&std::fs::read(path.with_extension("json")).unwrap()).unwrap();
            correct(&mut then, job);
            let now = lab.report(path.with_extension("weft"), &[]);
            assert!(!then.rows(main_table).is_empty(), "{format}/{job} has no {main_table}");
            assert_eq!(waits_by_site(&now), waits_by_site(&then), "{format}/{job}");
            for table in ["calls", "messages", "device_commands", "regions", "processes"] {
                assert_includes(&now[table], &then[table], &format!("{format}/{job}: {table}"));
            }
        }
    }
}

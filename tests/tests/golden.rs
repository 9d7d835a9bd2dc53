//! Recordings of real jobs, each with the report that the release which made it gave.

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

#[test]
fn earlier_recordings_give_the_same_calls_messages_commands_and_waits() {
    let lab = Lab::new();
    let jobs =
        [("mpi", "messages"), ("openmp", "waits"), ("opencl", "device_commands"), ("no-trace", "waits")];
    for format in ["jobs-2", "jobs-3"] {
        for (job, main_table) in jobs {
            let path = root().join("tests/golden").join(format).join(job);
            let then: Value =
                serde_json::from_slice(&std::fs::read(path.with_extension("json")).unwrap()).unwrap();
            let now = lab.report(path.with_extension("weft"), &[]);
            assert!(!then.rows(main_table).is_empty(), "{format}/{job} has no {main_table}");
            for table in ["calls", "messages", "device_commands", "waits", "regions", "processes"] {
                assert_includes(&now[table], &then[table], &format!("{format}/{job}: {table}"));
            }
        }
    }
}

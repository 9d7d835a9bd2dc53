//! The first step's results, however a file is split into shards.

use super::*;
use crate::Rules;
use crate::offline::diagnose;

#[test]
fn any_number_of_shards_gives_the_same_tables() {
    for job in ["mpi", "opencl"] {
        let path = format!("{}/../../tests/golden/jobs-3/{job}.weft", env!("CARGO_MANIFEST_DIR"));
        let trace = Trace::open(&[path]).unwrap();
        let report = |count| {
            let store = Arc::new(Store::default());
            let Index { ids, shards, .. } = Index::of(&trace, count, false, 2, &store);
            let digests = Digests(vec![Digest { store, ids: trace.translation(0, &ids), shards }]);
            serde_json::json!(diagnose(&trace, digests, &Rules::default()).unwrap())
        };
        let whole = report(1);
        assert!(whole["waits"].as_array().is_some_and(|waits| !waits.is_empty()), "{job}");
        for parts in [report(2), report(16)] {
            for table in [
                "calls",
                "messages",
                "waits",
                "device_commands",
                "processes",
                "functions",
                "efficiency",
                "quality",
            ] {
                assert_eq!(parts[table], whole[table], "{job}: {table}");
            }
        }
    }
}

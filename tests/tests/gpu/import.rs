//! `weft import`.

use std::fs;

use serde_json::json;
use weft_tests::*;

use crate::profile::Profile;
use crate::total;

/// Ten steps, each with a copy, a kernel, a graph of two kernels and a fill.
fn steps() -> Profile {
    let mut profile = Profile::default();
    for (step, start) in (0..10).map(|step| (step, step * 20_000)) {
        profile.host("user_annotation", &format!("ProfilerStep#{step}"), (start, 19_000));
        let (copy, bytes) = (profile.call("cudaMemcpyAsync", (start + 10, 10)), json!({"bytes": 1 << 20}));
        profile.command(
            "gpu_memcpy",
            "Memcpy HtoD (Pinned -> Device)",
            copy,
            7,
            (start + 30, 1000),
            bytes.clone(),
        );
        profile.host("cpu_op", "aten::mm", (start + 100, 50));
        profile.kernel("gemm<float>", start + 110, 7, (start + 1030, 8000));
        let graph = profile.call("cudaGraphLaunch", (start + 200, 20));
        profile.command("kernel", "relu", graph, 7, (start + 9030, 2000), json!({}));
        profile.command("kernel", "relu", graph, 8, (start + 9030, 3000), json!({}));
        let fill = profile.call("cudaMemsetAsync", (start + 300, 10));
        profile.command("gpu_memset", "Memset (Device)", fill, 8, (start + 12_030, 500), bytes);
        profile.call("cudaDeviceSynchronize", (start + 400, 12_140));
    }
    profile
}

#[track_caller]
fn assert_whole(report: &Report) {
    report.assert_complete();
    let counts = ["gemm<float>", "relu", "cudaMemcpyAsync", "cudaMemsetAsync"];
    assert_eq!(
        counts.map(|name| total(report, "device_commands", name, "count")),
        [10, 20, 10, 10],
        "{:#}",
        report["device_commands"]
    );
    assert_eq!([report.count("aten::mm"), total(report, "ranges", "ProfilerStep", "count")], [10, 10]);
    assert_eq!(total(report, "devices", "Test GPU", "busy_ns"), 10 * 12_500_000);
}

#[test]
fn a_ranges_own_time_is_not_advised_on_like_a_function() {
    let (lab, mut profile) = (Lab::new(), Profile::default());
    profile.host("user_annotation", "## backward ##", (0, 900_000));
    profile.kernel("gemm<float>", 10, 7, (100, 1000));
    let report = lab.report(Profile::import(&lab, &[profile]), &[]);
    let advice = "Speed up the host's code in the range \"## backward ##\",";
    assert!(
        report.rows("actions").iter().any(|it| it.text("text").starts_with(advice)),
        "{}",
        report["actions"]
    );
}

#[test]
fn every_verb_reads_an_import() {
    let lab = Lab::new();
    let trace = Profile::import(&lab, &[steps()]);
    assert_whole(&lab.report(&trace, &[]));
    let weft = |args: &[&str]| lab.run(Cmd::weft(args).arg(&trace)).ok();
    assert!(weft(&["graph"]).stdout.contains("gemm"));
    assert!(weft(&["compare", trace.to_str().unwrap()]).stdout.contains("Run time"));
    let faster = weft(&["project", "--device-speedup", "2", "--format", "json"]).json();
    assert_close(
        "the gain",
        faster.float("measured_ns") - faster.float("projected_ns"),
        10.0 * 11.5e6 / 2.0,
        0.02,
    );
    for format in ["perfetto", "otf2", "parquet", "pprof"] {
        weft(&["export", "--format", format, "-o", format]);
    }
    let [kernels] =
        perfetto_query(&lab.path("perfetto"), ["select count(*), sum(dur) from slice where name = 'relu'"]);
    assert_eq!(kernels, [["20", "50000000"]]);
}

#[test]
fn a_profile_is_the_same_however_it_was_saved() {
    let (lab, text) = (Lab::new(), steps().text());
    let mut shuffled = steps();
    fastrand::Rng::with_seed(1).shuffle(&mut shuffled.events);
    let saved = [
        ("shuffled.json", shuffled.text()),
        ("marked.json", format!("\u{feff}{}\r\n", text.replace(",\"", ",\r\n\t\""))),
        ("floats.json", text.replace("\"device\":0", "\"device\":0.0").replace("\"id\":0", "\"id\":0.0")),
        ("plain.json", text),
    ];
    saved.iter().for_each(|(name, text)| fs::write(lab.path(name), text).unwrap());
    lab.run(Cmd::shell("gzip -k plain.json; cp plain.json.gz misnamed.json")).ok();
    for name in ["shuffled.json", "marked.json", "floats.json", "plain.json.gz", "misnamed.json"] {
        let trace = lab.fresh_path("weft");
        lab.run(Cmd::weft(["import", name, "-o"]).arg(&trace)).ok();
        assert_whole(&lab.report(trace, &[]));
    }
}

#[test]
fn hip_is_read_as_cuda_is() {
    let lab = Lab::new();
    let text = steps().text().replace("\"cudaLaunch", "\"hipLaunch").replace("\"cudaDevice", "\"hipDevice");
    fs::write(lab.path("hip.json"), text).unwrap();
    lab.run(Cmd::weft(["import", "hip.json", "-o", "hip.weft"])).ok();
    let report = lab.report(lab.path("hip.weft"), &[]);
    assert_whole(&report);
    assert_eq!(report.counts(100, "hip")["hipLaunchKernel"], 10);
}

#[test]
fn a_bad_file_is_refused_and_the_old_trace_stays() {
    let (lab, text) = (Lab::new(), steps().text());
    let foreign = r#"{"traceEvents": [{"ph": "X", "cat": "blink", "name": "Paint", "ts": 1, "dur": 1}]}"#;
    let files = [("good.json", &text[..]), ("cut.json", &text[..text.len() / 2]), ("foreign.json", foreign)];
    files.iter().for_each(|(name, text)| fs::write(lab.path(name), text).unwrap());
    let make = r#"gzip -c good.json | head -c 300 > cut.json.gz; cp good.json twin.json; mkdir none; echo old > out.weft
        truncate -s 300G huge.json
        { printf '{"traceEvents": [{"name": "'; head -c 70000000 /dev/zero | tr '\0' a; } | gzip -1 > bomb.json.gz"#;
    lab.run(Cmd::shell(make)).ok();
    for (names, cause) in [
        ("cut.json", "cut short"),
        ("cut.json.gz", "cut short"),
        ("foreign.json", "not a trace of the PyTorch profiler"),
        ("/bin/sh", "not a trace of the PyTorch profiler"),
        ("huge.json", "too large"),
        ("bomb.json.gz", "too large"),
        ("good.json twin.json", "is of rank 0"),
        ("none", "has no .json"),
        ("missing.json", "cannot be read"),
    ] {
        let output = lab.run(Cmd::weft(["import", "-o", "out.weft"]).args(names.split(' ')));
        assert!(output.code == 1 && output.stderr.contains(cause), "{names}: {}", output.stderr);
        assert_eq!(fs::read_to_string(lab.path("out.weft")).unwrap(), "old\n");
    }
}

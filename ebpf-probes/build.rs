//! Compiles the BPF programs with clang.

use std::env::var;
use std::process::Command;

use weft_wire::layout;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    if var("CARGO_FEATURE_PROGRAMS").is_err() {
        return Ok(());
    }
    let out = var("OUT_DIR")?;
    let header: String =
        layout::ALL.iter().map(|(name, value)| format!("#define {name} {value}ULL\n")).collect();
    std::fs::write(format!("{out}/layout.h"), header)?;
    let arch = if var("CARGO_CFG_TARGET_ARCH")? == "aarch64" { "arm64" } else { "x86" };
    let clang = var("CLANG").unwrap_or("clang".into());
    let include = var("DEP_BPF_INCLUDE")?;
    let compile = |name: &str| {
        Command::new(&clang)
            .args([
                "-target",
                "bpf",
                "-mcpu=v3",
                "-O2",
                "-g",
                "-Wall",
                "-Werror",
                "-fdebug-compilation-dir=.",
            ])
            .arg(format!("-fdebug-prefix-map={out}=."))
            .arg(format!("-D__TARGET_ARCH_{arch}"))
            .args(["-I", &out, "-I", &include])
            .args(["-c", &format!("bpf/{name}.bpf.c"), "-o", &format!("{out}/{name}.bpf.o")])
            .status()
    };
    match ["system", "probes"]
        .into_iter()
        .map(compile)
        .find(|status| !status.as_ref().is_ok_and(|it| it.success()))
    {
        None => {}
        Some(Ok(_)) => {
            println!("cargo::error={clang} could not compile the BPF programs; weft needs clang 14 or later")
        }
        Some(Err(cause)) => {
            println!("cargo::error=cannot run {clang} ({cause}); install clang, or name it in CLANG")
        }
    }
    Ok(())
}

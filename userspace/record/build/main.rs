//! Builds the library that is loaded into traced programs, so that the `weft` binary can carry it.

mod portable;

use std::env::var;
use std::path::Path;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for source in
        ["../apis/src", "../inline", "../python/src", "../steer/src", "../wire/src", "../../gpu-bridge/src"]
    {
        println!("cargo::rerun-if-changed={source}");
    }
    let (out, target) = (var("OUT_DIR")?, var("TARGET")?);
    // Beside this build's own folder, so that checks, tests and builds share one copy.
    let folder =
        Path::new(&out).ancestors().nth(3).ok_or("OUT_DIR is not in a target folder")?.join("inline");
    let mut cargo = Command::new(var("CARGO")?);
    cargo.args(["build", "--package", "weft-inline", "--profile", "inline", "--target", &target]);
    cargo.arg("--target-dir").arg(&folder);
    // The outer build's lints, coverage and sanitizers must not end up in other people's programs.
    for name in [
        "RUSTC_WORKSPACE_WRAPPER",
        "CARGO_ENCODED_RUSTFLAGS",
        "RUSTFLAGS",
        "CARGO_RESOLVER_FEATURE_UNIFICATION",
    ] {
        cargo.env_remove(name);
    }
    if !cargo.status()?.success() {
        return Err("the inline library did not build".into());
    }
    let built = std::fs::read(folder.join(target).join("inline/libweft_inline.so"))?;
    let (library, glibc_minor) = portable::make(&built)?;
    std::fs::write(Path::new(&out).join("libweft_inline.so"), library)?;
    println!("cargo::rustc-env=WEFT_GLIBC_MINOR={glibc_minor}");
    Ok(())
}

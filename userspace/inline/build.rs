//! Keeps the library from bringing anything into a program but itself.

fn main() {
    // A preloaded libgcc_s would stand in for a newer one that the program brings with it.
    println!("cargo::rustc-link-lib=static:-bundle,+whole-archive=gcc_eh");
    // Redirected functions point into this library for as long as the process lives.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // Newer distributions pack relocations by default, which a loader before glibc 2.36 leaves unapplied.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nopack-relative-relocs");
}

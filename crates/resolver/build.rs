fn main() {
    // The configs are embedded, so a new or changed one must rebuild the crate.
    println!("cargo::rerun-if-changed=../../configs");
}

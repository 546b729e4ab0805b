fn main() {
    // The kernels are embedded as a folder, which cargo does not watch by itself.
    println!("cargo::rerun-if-changed=../../kernels");
}

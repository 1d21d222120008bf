//! Names the shared library as it is installed.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The number is the interface's, which only grows. It does not follow the version.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libibcomm.so.1");
    // Helper threads may still run its code after a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}

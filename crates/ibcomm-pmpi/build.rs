//! Finds the MPI, compiles what only its header knows, and links to it.

use std::path::Path;

use ibcomm_probe::Environment;

fn main() {
    for name in ["MPI_PKG_CONFIG", "CRAY_MPICH_DIR", "MPICC", "I_MPI_ROOT", "PATH"] {
        println!("cargo::rerun-if-env-changed={name}");
    }
    println!("cargo::rustc-check-cfg=cfg(open_mpi, large_counts)");
    let mpi = match ibcomm_probe::mpi(&Environment::current()) {
        Ok(mpi) => mpi,
        Err(error) => return println!("cargo::error={}", error.summary()),
    };
    println!("cargo::rerun-if-changed=src/header.c");
    println!("cargo::rerun-if-changed={}", mpi.include().join("mpi.h").display());
    if mpi.vendor() == Some("Open MPI") {
        println!("cargo::rustc-cfg=open_mpi");
    }
    if mpi.standard() >= Some(4) {
        println!("cargo::rustc-cfg=large_counts");
    }
    cc::Build::new().file("src/header.c").include(mpi.include()).compile("header");

    let folder = mpi.library().display();
    let is_mpich = !mpi.library().join("libmpi.so").exists();
    println!("cargo::rustc-link-search=native={folder}");
    println!("cargo::rustc-link-lib={}", if is_mpich { "mpich" } else { "mpi" });
    // The launcher and its scripts may have the library preloaded too, and must be able to load it.
    println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");

    // For the tests.
    for (name, program) in [("WRAPPER", mpi.wrapper()), ("LAUNCHER", mpi.launcher())] {
        println!("cargo::rustc-env=MPI_{name}={}", program.unwrap_or(Path::new("")).display());
    }
    println!("cargo::rustc-env=MPI_LIBRARY={folder}");
}

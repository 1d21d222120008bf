use ibcomm_probe::mpi;

use crate::tree::{Tree, check_error};

const OPEN_MPI: &str =
    "#define OMPI_MAJOR_VERSION 5\n#define OMPI_MINOR_VERSION 0\n#define OMPI_RELEASE_VERSION 3";
const MPICH: &str = "#define MPICH_VERSION \"4.2.1\"\n#define MPI_VERSION    4";

fn install(tree: &Tree, prefix: &str, header: &str, wrapper: &str) {
    tree.file(&format!("{prefix}/include/mpi.h"), header)
        .file(&format!("{prefix}/lib/libmpi.so"), "");
    tree.program(
        wrapper,
        &format!(r#"echo "cc -I'$ROOT/{prefix}/include' -L'$ROOT/{prefix}/lib'""#),
    );
}

#[test]
fn the_header_tells_the_vendor() {
    let intel = format!("{MPICH}\n#define I_MPI_VERSION \"2021.18.0\"");
    let cases = [
        (OPEN_MPI, "Open MPI", "5.0.3"),
        (MPICH, "MPICH", "4.2.1"),
        (&intel, "Intel MPI", "2021.18.0"),
    ];
    for (header, vendor, version) in cases {
        let tree = Tree::new();
        install(&tree, "my mpi", header, "usr/bin/mpicc");
        let found = mpi(&tree.env()).unwrap();
        assert_eq!((found.vendor(), found.version()), (Some(vendor), Some(version)));
        assert_eq!(found.include(), tree.path("my mpi/include"));
        assert_eq!(found.library(), tree.path("my mpi/lib"));
        assert_eq!(found.launcher(), None);
        assert_eq!(found.standard(), (vendor != "Open MPI").then_some(4));
    }
}

#[test]
fn the_launcher_is_the_wrappers_own() {
    let tree = Tree::new();
    install(&tree, "open mpi", OPEN_MPI, "usr/bin/mpicc");
    install(&tree, "mpich", MPICH, "usr/bin/mpicc.mpich");
    tree.program("usr/bin/mpirun", "").program("usr/bin/mpiexec.mpich", "");
    assert_eq!(mpi(&tree.env()).unwrap().launcher().unwrap(), tree.path("usr/bin/mpirun"));
    let found = mpi(&tree.env().with("MPICC", "mpicc.mpich")).unwrap();
    assert_eq!(found.wrapper().unwrap(), tree.path("usr/bin/mpicc.mpich"));
    assert_eq!(found.launcher().unwrap(), tree.path("usr/bin/mpiexec.mpich"));
}

#[test]
fn overrides_decide_and_never_fall_back() {
    let tree = Tree::new();
    install(&tree, "open mpi", OPEN_MPI, "usr/bin/mpicc");
    install(&tree, "cray", "", "cray/bin/cc");
    let package = tree.path("cray/lib/pkgconfig/mpich.pc");
    tree.pkg_config(package.to_str().unwrap(), "cray");
    let cases = [
        ("MPI_PKG_CONFIG", package),
        ("CRAY_MPICH_DIR", tree.path("cray")),
        ("MPICC", tree.path("cray/bin/cc")),
    ];
    for (variable, value) in cases {
        let with = |value| mpi(&tree.env().with(variable, value));
        assert_eq!(with(value).unwrap().include(), tree.path("cray/include"));
        check_error(with(tree.path("gone")), Some(variable), &["gone"]);
    }
}

#[test]
fn a_wrapper_without_its_files_is_not_enough() {
    for file in ["include/mpi.h", "lib/libmpi.so"] {
        let tree = Tree::new();
        install(&tree, "my mpi", OPEN_MPI, "usr/bin/mpicc");
        tree.remove(&format!("my mpi/{file}"));
        let lacks = format!("no {}", file.rsplit('/').next().unwrap());
        check_error(mpi(&tree.env()), None, &[&lacks, "pkg-config mpich", "pkg-config ompi"]);
    }
}

use ibcomm_probe::ofed;

use crate::tree::{Tree, check_error};

fn installed_in(prefix: &str) -> Tree {
    let tree = Tree::new();
    tree.file(&format!("{prefix}/include/infiniband/verbs.h"), "");
    tree.file(&format!("{prefix}/lib/libibverbs.so"), "");
    tree
}

#[test]
fn found_by_variables_or_pkg_config() {
    let tree = installed_in("my ofed");
    let (include, library) = (tree.path("my ofed/include"), tree.path("my ofed/lib"));
    check_error(
        ofed(&tree.env()),
        None,
        &["pkg-config", "usr/include", "usr/lib64", "libibverbs-dev"],
    );
    for variable in ["LIBRARY_PATH", "LD_LIBRARY_PATH"] {
        let found = ofed(&tree.env().with("CPATH", &include).with(variable, &library)).unwrap();
        assert_eq!((found.include(), found.library()), (&*include, &*library));
    }
    let found = ofed(&tree.pkg_config("libibverbs", "my ofed").env()).unwrap();
    assert_eq!((found.include(), found.library()), (&*include, &*library));
    assert_eq!(found.version(), Some("4.5.6"));
}

#[test]
fn half_an_installation_is_not_found() {
    let tree = installed_in("usr");
    tree.link("usr/lib/libibverbs.so", "usr/lib/libibverbs.so.1.14.44.0");
    check_error(ofed(&tree.env()), None, &["libibverbs.so is a broken link"]);
    tree.file("usr/lib/libibverbs.so.1.14.44.0", "");
    assert_eq!(ofed(&tree.env()).unwrap().version(), Some("1.14.44.0"));
    tree.remove("usr/include/infiniband/verbs.h");
    check_error(ofed(&tree.env()), None, &["no infiniband/verbs.h"]);
}

#[test]
fn reports_missing_tools_and_active_devices() {
    let tree = installed_in("usr");
    tree.program("usr/bin/cc", "").program("usr/bin/make", "").program("usr/bin/python3", "");
    tree.file("usr/bin/cmake", "not executable").pkg_config("libnl-3.0", "usr");
    tree.file("usr/lib/llvm-14/lib/libclang-cpp.so.14", "");
    tree.file("sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN\n");
    tree.file("sys/class/infiniband/mlx5_1/ports/2/state", "4: ACTIVE\n");
    let found = ofed(&tree.env()).unwrap();
    assert_eq!(found.missing_tools(), ["cmake", "libnl-route-3", "libclang"]);
    assert_eq!(found.devices(), ["mlx5_1"]);
    tree.file("usr/lib/llvm-14/lib/libclang.so.1", "");
    assert_eq!(ofed(&tree.env()).unwrap().missing_tools(), ["cmake", "libnl-route-3"]);
}

use ibcomm_probe::nvtx;

use crate::tree::{Tree, check_error};

#[test]
fn the_header_is_enough_wherever_it_is() {
    let target = format!("my sdk/targets/{}-linux/include", std::env::consts::ARCH);
    let cases = [
        ("NVTX_ROOT_DIR", "my sdk/include"),
        ("NVTX_ROOT_DIR", "my sdk/c/include"),
        ("CUDA_HOME", "my sdk/include"),
        ("CUDA_HOME", &target),
        ("CPATH", "my sdk"),
        ("UNRELATED", "usr/local/cuda/include"),
    ];
    for (variable, include) in cases {
        let tree = Tree::new();
        tree.file(&format!("{include}/nvtx3/nvToolsExt.h"), "# define NVTX_VERSION 3\r\n");
        let found = nvtx(&tree.env().with(variable, tree.path("my sdk"))).unwrap();
        assert_eq!((found.include(), found.library()), (&*tree.path(include), None));
        assert_eq!(found.version(), Some(3));
    }
}

#[test]
fn the_library_is_optional_and_not_enough() {
    let tree = Tree::new();
    tree.file("opt/cuda/lib64/libnvToolsExt.so", "");
    check_error(nvtx(&tree.env()), None, &["opt/cuda/include", "usr/include"]);
    check_error(nvtx(&tree.env().with("CUDA_HOME", tree.path("opt/cuda"))), None, &[]);

    tree.file("opt/cuda/include/nvtx3/nvToolsExt.h", "");
    assert_eq!(nvtx(&tree.env()).unwrap().library().unwrap(), tree.path("opt/cuda/lib64"));
    let overridden = tree.env().with("NVTX_ROOT_DIR", tree.path("opt"));
    check_error(nvtx(&overridden), Some("NVTX_ROOT_DIR"), &["no nvtx3/nvToolsExt.h"]);
}

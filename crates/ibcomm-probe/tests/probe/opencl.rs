use ibcomm_probe::opencl;

use crate::tree::{Tree, check_error};

#[test]
fn a_platform_must_be_registered_and_installed() {
    let tree = Tree::new();
    tree.file("etc/OpenCL/vendors/pocl.icd", "libpocl.so.2\r\n");
    check_error(opencl(&tree.env()), None, &["usr/lib", "ocl-icd-libopencl1"]);
    tree.file("usr/lib/libOpenCL.so.1", "");
    assert!(opencl(&tree.env()).unwrap().platforms().is_empty());

    tree.file("usr/lib/libpocl.so.2", "");
    let found = opencl(&tree.env()).unwrap();
    assert_eq!(found.platforms(), [tree.path("usr/lib/libpocl.so.2")]);
    assert_eq!((found.include(), found.library()), (None, &*tree.path("usr/lib")));
}

#[test]
fn overrides_name_platforms() {
    let tree = Tree::new();
    let platform = tree.path("my gpu/libgpu.so");
    tree.file("usr/lib/libOpenCL.so.1", "").file("my gpu/libgpu.so", "");
    tree.file("my gpu/gpu.icd", platform.to_str().unwrap());
    let cases = [
        ("OCL_ICD_VENDORS", "my gpu"),
        ("OCL_ICD_VENDORS", "my gpu/gpu.icd"),
        ("OCL_ICD_FILENAMES", "my gpu/libgpu.so"),
    ];
    for (variable, value) in cases {
        let with = |value| opencl(&tree.env().with(variable, tree.path(value)));
        assert_eq!(with(value).unwrap().platforms(), [platform.as_path()]);
        check_error(with("gone"), Some(variable), &["gone"]);
    }
}

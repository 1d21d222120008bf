use ibcomm_probe::internal::nvcc;
use ibcomm_probe::{Version, cuda};

use crate::tree::{Tree, check_error};

const ARCH: &str = std::env::consts::ARCH;

/// A toolkit whose nvcc refuses any host compiler that exits with a failure.
fn install(tree: &Tree, root: &str, release: &str, include: &str, library: &str) {
    let nvcc = format!(
        r#"if [ "$1" = --version ]; then echo "Cuda compilation tools, release {release}, V{release}.1"
        elif ! "$2"; then echo "error: unsupported GNU version" >&2; exit 1; fi"#
    );
    tree.program(&format!("{root}/bin/nvcc"), &nvcc).program("usr/bin/g++", "");
    tree.file(&format!("{root}/{include}/cuda.h"), "");
    tree.file(&format!("{root}/{library}/stubs/libcuda.so"), "");
}

fn with_toolkit() -> Tree {
    let tree = Tree::new();
    install(&tree, "usr/local/cuda", "12.4", "include", "lib64");
    tree
}

#[test]
fn finds_each_vendors_layout() {
    let layouts = [
        ("usr/local/cuda", "include".to_owned(), "lib64".to_owned()),
        ("usr", "include".to_owned(), format!("lib/{ARCH}-linux-gnu")),
        ("opt/cuda", format!("targets/{ARCH}-linux/include"), format!("targets/{ARCH}-linux/lib")),
        ("a home/.local/share/ibcomm/cuda", "include".to_owned(), "lib".to_owned()),
    ];
    for (root, include, library) in layouts {
        let tree = Tree::new();
        install(&tree, root, "12.10", &include, &library);
        tree.file(&format!("{root}/targets/ppc64le-linux/include/cuda.h"), "");
        let found = cuda(&tree.env().with("HOME", tree.path("a home"))).unwrap();
        let root = tree.path(root);
        assert_eq!(found.nvcc(), root.join("bin/nvcc"));
        assert_eq!(found.include(), root.join(include));
        assert_eq!(found.library(), root.join(&library));
        assert_eq!(found.link_folder(), root.join(library).join("stubs"));
        assert_eq!(found.version(), Version::new(12, 10));
        assert_eq!(found.host_compiler(), tree.path("usr/bin/g++"));
    }
}

#[test]
fn follows_a_link_on_the_path() {
    let tree = with_toolkit();
    install(&tree, "my cuda", "13.0", "include", "lib64");
    tree.link("usr/bin/nvcc", "my cuda/bin/nvcc");
    assert_eq!(cuda(&tree.env()).unwrap().root(), tree.path("my cuda"));
}

#[test]
fn an_override_decides_and_never_falls_back() {
    let tree = with_toolkit();
    install(&tree, "my cuda", "13.0", "include", "lib64");
    for variable in ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDA_TOOLKIT_ROOT_DIR"] {
        let with = |value| cuda(&tree.env().with(variable, value));
        assert_eq!(with(tree.path("my cuda")).unwrap().root(), tree.path("my cuda"));
        assert_eq!(with(" ".into()).unwrap().root(), tree.path("usr/local/cuda"));
        check_error(with(tree.path("gone")), Some(variable), &["gone: no such folder"]);
    }
}

#[test]
fn names_what_half_a_toolkit_lacks() {
    for file in ["bin/nvcc", "include/cuda.h", "lib64/stubs/libcuda.so"] {
        let tree = with_toolkit();
        tree.remove(&format!("usr/local/cuda/{file}"));
        let lacks = file.rsplit('/').next().unwrap();
        check_error(cuda(&tree.env()), None, &[lacks, "PATH: no nvcc", "opt/cuda", "CUDA_HOME"]);
    }
}

#[test]
fn passes_over_a_toolkit_that_is_too_old() {
    let tree = Tree::new();
    install(&tree, "usr", "11.5", "include", "lib64");
    check_error(cuda(&tree.env()), None, &["release 11.5 is older than 11.8"]);
    install(&tree, "opt/cuda", "11.8", "include", "lib64");
    assert_eq!(cuda(&tree.env()).unwrap().root(), tree.path("opt/cuda"));
}

#[test]
fn looks_for_a_host_compiler_that_nvcc_accepts() {
    let tree = with_toolkit();
    tree.program("usr/bin/g++", "exit 1");
    check_error(cuda(&tree.env()), None, &["unsupported GNU version", "NVCC_CCBIN"]);
    tree.program("usr/bin/g++-12", "");
    assert_eq!(cuda(&tree.env()).unwrap().host_compiler(), tree.path("usr/bin/g++-12"));
    check_error(cuda(&tree.env().with("NVCC_CCBIN", "g++")), Some("NVCC_CCBIN"), &["unsupported"]);
}

#[test]
fn a_stub_is_no_driver_and_native_needs_one() {
    let tree = with_toolkit();
    tree.file("usr/local/cuda/lib64/stubs/libcuda.so.1", "");
    let env = tree.env().with("LD_LIBRARY_PATH", tree.path("usr/local/cuda/lib64/stubs"));
    let native = nvcc::Options::from_env(&env.clone().with("IBCOMM_CUDA_ARCH", "native")).unwrap();
    let command = || nvcc::command(&cuda(&env).unwrap(), &native, &tree.path(""));
    assert_eq!(cuda(&env).unwrap().driver(), None);
    assert_eq!(command().unwrap_err().variable, "IBCOMM_CUDA_ARCH");

    tree.file("etc/ld.so.conf.d/nvidia.conf", "# a comment\n/a driver\n");
    tree.file("a driver/libcuda.so.1", "");
    assert_eq!(cuda(&env).unwrap().driver().unwrap(), tree.path("a driver/libcuda.so.1"));
    assert!(command().unwrap().get_args().any(|flag| flag == "-arch=native"));
}

use ibcomm_probe::winverbs;

use crate::tree::{Tree, check_error};

#[test]
fn the_override_comes_before_the_system_drive() {
    let tree = Tree::new();
    tree.file("C/OFED_SDK/Inc/rdma/winverbs.h", "").file("C/OFED_SDK/Lib/winverbs.lib", "");
    tree.file("my sdk/inc/rdma/WinVerbs.h", "").file("my sdk/LIB/winverbs.lib", "");
    let env = tree.env().with("SystemDrive", tree.path("C"));
    let found = winverbs(&env).unwrap();
    assert_eq!(found.include(), tree.path("C/OFED_SDK/Inc"));
    assert_eq!(found.library(), tree.path("C/OFED_SDK/Lib"));

    let with = |folder| winverbs(&env.clone().with("WINVERBS_PATH", tree.path(folder)));
    assert_eq!(with("my sdk").unwrap().include(), tree.path("my sdk/inc"));
    check_error(with("gone"), Some("WINVERBS_PATH"), &["gone/Inc", "gone/Lib"]);
}

#[test]
fn it_needs_both_the_header_and_the_library() {
    for (present, missing) in [("Inc/rdma/winverbs.h", "Lib"), ("Lib/winverbs.lib", "Inc")] {
        let tree = Tree::new();
        tree.file(&format!("C/OFED_SDK/{present}"), "");
        let env = tree.env().with("SystemDrive", tree.path("C"));
        check_error(winverbs(&env), None, &[&format!("OFED_SDK/{missing}"), "does not use it"]);
    }
}

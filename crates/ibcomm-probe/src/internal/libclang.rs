use std::path::{Path, PathBuf};

use crate::Environment;
use crate::environment::{children, file_name};

/// Whether bindgen will find a libclang to load.
pub fn has_libclang(env: &Environment) -> bool {
    let is_libclang = |path: &Path| {
        let name = file_name(path);
        let named = name.starts_with("libclang.so") || name.starts_with("libclang-");
        named && name.contains(".so") && !name.contains("-cpp") && path.is_file()
    };
    let holds_it = |folder: &Path| children(folder).iter().any(|path| is_libclang(path));
    if let Some(path) = env.variable("LIBCLANG_PATH").map(Path::new) {
        return is_libclang(path) || holds_it(path);
    }
    let mut folders = env.library_folders();
    let releases = ["usr/lib", "usr/lib64"].into_iter().flat_map(|lib| children(&env.system(lib)));
    folders.extend(releases.filter(|r| file_name(r).starts_with("llvm")).map(|r| r.join("lib")));
    let configured = env.program("llvm-config").and_then(|tool| env.run(&tool, &["--libdir"]).ok());
    folders.extend(configured.map(|folder| PathBuf::from(folder.trim())));
    folders.iter().any(|folder| holds_it(folder))
}

use std::path::{Path, PathBuf};

use crate::environment::{absolute, children, file_name};
use crate::search::Search;
use crate::{Environment, Error};

/// The SDK of OFED for Windows. It is detected but not used: ibcomm has no Windows link, and the
/// SDK has had no release since 2013.
#[derive(Clone, Debug)]
pub struct Winverbs {
    include: PathBuf,
    library: PathBuf,
}

impl Winverbs {
    /// The folder `Inc`, which holds `rdma/winverbs.h`.
    pub fn include(&self) -> &Path {
        &self.include
    }

    /// The folder `Lib`, which holds `winverbs.lib`.
    pub fn library(&self) -> &Path {
        &self.library
    }
}

/// Finds Winverbs under `WINVERBS_PATH`, or else `%SystemDrive%\OFED_SDK`, on any system.
pub fn winverbs(env: &Environment) -> Result<Winverbs, Error> {
    let mut search = Search::default();
    find(env, &mut search).ok_or_else(|| {
        search.fail("Winverbs SDK", "Nothing to install: ibcomm detects it, but does not use it.")
    })
}

fn find(env: &Environment, search: &mut Search) -> Option<Winverbs> {
    let root = if let Some(root) = env.variable("WINVERBS_PATH") {
        search.obey("WINVERBS_PATH");
        absolute(root.as_ref())
    } else {
        search.miss("WINVERBS_PATH", "not set");
        let drive = env.first_set(&["SystemDrive", "SYSTEMDRIVE"]).ok_or("not set".to_owned());
        let mut root = search.step(r"%SystemDrive%\OFED_SDK", drive)?.1.as_os_str().to_owned();
        // Joining onto "C:" would give a path relative to that drive's working folder.
        root.push(std::path::MAIN_SEPARATOR_STR);
        PathBuf::from(root).join("OFED_SDK")
    };
    let mut folder = |name: &str, file: &str| {
        let folder = ignoring_case(&root, name);
        let found = ignoring_case(&folder, file).is_file() || search.has(&folder, file);
        found.then_some(folder)
    };
    let (include, library) = (folder("Inc", "rdma/winverbs.h"), folder("Lib", "winverbs.lib"));
    Some(Winverbs { include: include?, library: library? })
}

/// Joins paths as Windows matches them, so that a copy of the SDK is found on any file system.
fn ignoring_case(folder: &Path, relative: &str) -> PathBuf {
    relative.split('/').fold(folder.to_owned(), |folder, name| {
        let same = children(&folder).into_iter().find(|c| file_name(c).eq_ignore_ascii_case(name));
        same.unwrap_or_else(|| folder.join(name))
    })
}

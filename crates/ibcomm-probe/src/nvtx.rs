use std::path::{Path, PathBuf};

use crate::cuda::{roots, target_folders};
use crate::environment::absolute;
use crate::search::{Search, defined_number, locate};
use crate::{Environment, Error};

const HEADER: &str = "nvtx3/nvToolsExt.h";

/// The headers of NVIDIA's Tools Extension.
#[derive(Clone, Debug)]
pub struct Nvtx {
    include: PathBuf,
    library: Option<PathBuf>,
    version: Option<u32>,
}

impl Nvtx {
    /// The folder that holds `nvtx3/nvToolsExt.h`.
    pub fn include(&self) -> &Path {
        &self.include
    }

    /// The folder that holds `libnvToolsExt.so`, which NVTX 3 does not need.
    pub fn library(&self) -> Option<&Path> {
        self.library.as_deref()
    }

    /// The header's `NVTX_VERSION`.
    pub fn version(&self) -> Option<u32> {
        self.version
    }
}

/// Finds NVTX under `NVTX_ROOT_DIR`, or else under the CUDA root, on `CPATH` or in the system.
pub fn nvtx(env: &Environment) -> Result<Nvtx, Error> {
    let mut search = Search::default();
    let under =
        |root: &Path| [vec![root.join("include")], target_folders(root, "include")].concat();
    let folders = if let Some(root) = env.variable("NVTX_ROOT_DIR") {
        search.obey("NVTX_ROOT_DIR");
        let root = absolute(root.as_ref());
        // The last two: a checkout of NVTX, and the include folder itself.
        [under(&root), vec![root.join("c/include"), root]].concat()
    } else {
        search.miss("NVTX_ROOT_DIR", "not set");
        // A toolkit without NVTX is no fault of CUDA_HOME.
        let roots = roots(env, &mut Search::default());
        roots.iter().flat_map(|root| under(root)).chain(env.include_folders()).collect()
    };
    let Some(include) = search.folder_with(HEADER, &folders) else {
        let advice = "Install the CUDA toolkit's NVTX headers, or set NVTX_ROOT_DIR.";
        return Err(search.fail("NVTX", advice));
    };
    let prefix = include.parent().unwrap_or(&include);
    let libraries =
        [vec![prefix.join("lib64"), prefix.join("lib")], env.library_folders()].concat();
    let library = locate("libnvToolsExt.so", &libraries).and_then(|l| Some(l.parent()?.to_owned()));
    let version = defined_number(&include.join(HEADER), "NVTX_VERSION");
    Ok(Nvtx { include, library, version })
}

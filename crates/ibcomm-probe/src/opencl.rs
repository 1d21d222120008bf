use std::path::{Path, PathBuf};

use crate::environment::children;
use crate::search::{Search, locate};
use crate::{Environment, Error};

/// The OpenCL loader, and the platforms that are registered with it.
#[derive(Clone, Debug)]
pub struct OpenCl {
    include: Option<PathBuf>,
    library: PathBuf,
    platforms: Vec<PathBuf>,
}

impl OpenCl {
    /// The folder that holds `CL/cl.h`, which a Rust program does not need.
    pub fn include(&self) -> Option<&Path> {
        self.include.as_deref()
    }

    /// The folder that holds the loader, `libOpenCL.so.1`.
    pub fn library(&self) -> &Path {
        &self.library
    }

    /// The library of each platform that is both registered and installed. There may be none.
    pub fn platforms(&self) -> &[PathBuf] {
        &self.platforms
    }
}

/// Finds the OpenCL loader, and the platforms in `OCL_ICD_FILENAMES` and in `OCL_ICD_VENDORS` or
/// else `/etc/OpenCL/vendors`. No platform is loaded.
pub fn opencl(env: &Environment) -> Result<OpenCl, Error> {
    let mut search = Search::default();
    find(env, &mut search).ok_or_else(|| {
        let advice = "Install ocl-icd-libopencl1 and your GPU's OpenCL driver, \
                      or pocl-opencl-icd to run on the CPU.";
        search.fail("OpenCL", advice)
    })
}

fn find(env: &Environment, search: &mut Search) -> Option<OpenCl> {
    let folders = env.loader_folders();
    let library = search.folder_with("libOpenCL.so.1", &folders)?;
    let vendors = env.system("etc/OpenCL/vendors");
    // Joining an absolute path replaces the folder, so both kinds of name are found.
    let installed = |name: &str| locate(name.trim(), &folders);
    let registered = |file: &Path| installed(std::fs::read_to_string(file).ok()?.lines().next()?);
    let is_icd = |file: &Path| file.extension().is_some_and(|extension| extension == "icd");
    let in_folder = |folder: &Path| -> Vec<PathBuf> {
        children(folder).iter().filter(|file| is_icd(file)).filter_map(|f| registered(f)).collect()
    };

    let mut platforms = match env.first_set(&["OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH"]) {
        None => in_folder(&vendors),
        Some((variable, path)) => {
            let platforms = if path.is_dir() {
                in_folder(path)
            } else if is_icd(path) {
                registered(&vendors.join(path)).or_else(|| registered(path)).into_iter().collect()
            } else {
                installed(&path.to_string_lossy()).into_iter().collect()
            };
            if platforms.is_empty() {
                search.obey(variable);
                search.miss(path.display(), "leads to no installed platform");
                return None;
            }
            platforms
        }
    };
    let extra = env.variable("OCL_ICD_FILENAMES").unwrap_or_default().to_string_lossy();
    for name in extra.split(':').filter(|name| !name.is_empty()) {
        search.obey("OCL_ICD_FILENAMES");
        platforms.push(search.step(name, installed(name).ok_or("no such library".to_owned()))?);
    }
    let include = env.include_folders().into_iter().find(|f| f.join("CL/cl.h").is_file());
    Some(OpenCl { include, library, platforms })
}

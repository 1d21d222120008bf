use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::environment::{absolute, children, file_name, multiarch_folder};
use crate::search::{Search, locate};
use crate::{Environment, Error, Version};

const ROOT_VARIABLES: [&str; 4] = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDA_TOOLKIT_ROOT_DIR"];
const COMPILER_VARIABLES: [&str; 2] = ["NVCC_CCBIN", "CUDAHOSTCXX"];

/// A CUDA toolkit that can compile kernels here.
#[derive(Clone, Debug)]
pub struct Cuda {
    toolkit: Toolkit,
    host_compiler: PathBuf,
    driver: Option<PathBuf>,
}

#[derive(Clone, Debug)]
struct Toolkit {
    root: PathBuf,
    nvcc: PathBuf,
    include: PathBuf,
    library: PathBuf,
    link_folder: PathBuf,
    version: Version,
}

impl Cuda {
    /// The oldest toolkit that is accepted.
    pub const MINIMUM_VERSION: Version = Version::new(11, 8);

    /// The variables that choose the toolkit and its host compiler, for `rerun-if-env-changed`.
    ///
    /// `PATH` counts too, but differs between a shell and an editor, which would then rebuild
    /// each other's work.
    pub const VARIABLES: &[&str] = &[
        "CUDA_HOME",
        "CUDA_PATH",
        "CUDA_ROOT",
        "CUDA_TOOLKIT_ROOT_DIR",
        "NVCC_CCBIN",
        "CUDAHOSTCXX",
        "NVCC_PREPEND_FLAGS",
        "NVCC_APPEND_FLAGS",
    ];

    /// The folder that the toolkit is installed in.
    pub fn root(&self) -> &Path {
        &self.toolkit.root
    }

    /// The compiler.
    pub fn nvcc(&self) -> &Path {
        &self.toolkit.nvcc
    }

    /// The folder that holds `cuda.h`.
    pub fn include(&self) -> &Path {
        &self.toolkit.include
    }

    /// The folder that holds the toolkit's libraries.
    pub fn library(&self) -> &Path {
        &self.toolkit.library
    }

    /// The folder that holds a `libcuda.so` to link against, which is usually a stub.
    pub fn link_folder(&self) -> &Path {
        &self.toolkit.link_folder
    }

    /// The toolkit's release.
    pub fn version(&self) -> Version {
        self.toolkit.version
    }

    /// A C++ compiler that this nvcc accepts, to pass as `-ccbin`.
    pub fn host_compiler(&self) -> &Path {
        &self.host_compiler
    }

    /// The driver's `libcuda.so.1`. Without it a program that links CUDA builds, but can't start.
    pub fn driver(&self) -> Option<&Path> {
        self.driver.as_deref()
    }
}

/// Finds a CUDA toolkit, laid out as NVIDIA, Debian or conda does it.
///
/// The first of `CUDA_HOME`, `CUDA_PATH`, `CUDA_ROOT` and `CUDA_TOOLKIT_ROOT_DIR` that is set
/// decides. With none, it tries the `nvcc` on `PATH`, `/usr/local/cuda`, `/opt/cuda`, and the
/// folder that `cargo xtask setup` fills for a user who can't write there.
/// `NVCC_CCBIN` or `CUDAHOSTCXX` names the host compiler.
pub fn cuda(env: &Environment) -> Result<Cuda, Error> {
    let mut search = Search::default();
    let mut wanted = "CUDA toolkit";
    let mut advice = "Install CUDA 11.8 or later (`cargo xtask setup` fetches its compiler), \
                      or set CUDA_HOME to its folder.";
    for root in roots(env, &mut search) {
        let Some(toolkit) = inspect(env, &root, &mut search) else { continue };
        if let Some(host_compiler) = host_compiler(env, &toolkit.nvcc, &mut search) {
            return Ok(Cuda { toolkit, host_compiler, driver: driver(env) });
        }
        wanted = "host compiler that nvcc accepts";
        advice = "Install a g++ that this CUDA release supports, and name it in NVCC_CCBIN.";
    }
    Err(search.fail(wanted, advice))
}

/// The folders that may hold a toolkit, best first.
pub(crate) fn roots(env: &Environment, search: &mut Search) -> Vec<PathBuf> {
    if let Some((variable, root)) = env.first_set(&ROOT_VARIABLES) {
        search.obey(variable);
        return vec![absolute(root)];
    }
    search.miss(ROOT_VARIABLES.join(", "), "not set");
    let mut roots = Vec::new();
    match env.program("nvcc") {
        // A link in /usr/bin may lead into a toolkit elsewhere.
        Some(nvcc) => {
            let programs = [nvcc.canonicalize().ok(), Some(nvcc)].into_iter().flatten();
            roots.extend(programs.filter_map(|path| Some(path.parent()?.parent()?.to_owned())));
        }
        None => search.miss("PATH", "no nvcc"),
    }
    roots.extend([env.system("usr/local/cuda"), env.system("opt/cuda")]);
    roots.extend(env.variable("HOME").map(|home| Path::new(home).join(".local/share/ibcomm/cuda")));
    roots.dedup();
    roots
}

/// `root/targets/*/leaf`, for the targets that this machine runs.
pub(crate) fn target_folders(root: &Path, leaf: &str) -> Vec<PathBuf> {
    let native = |name: String| match std::env::consts::ARCH {
        "aarch64" => name.starts_with("sbsa") || name.starts_with("aarch64"),
        arch => name.starts_with(arch),
    };
    let targets = children(&root.join("targets")).into_iter();
    targets.filter(|target| native(file_name(target))).map(|target| target.join(leaf)).collect()
}

fn inspect(env: &Environment, root: &Path, search: &mut Search) -> Option<Toolkit> {
    if !search.has(root, "bin/nvcc") {
        return None;
    }
    let nvcc = root.join("bin/nvcc");
    let version = search.step(nvcc.display(), release(env, &nvcc))?;

    let includes = [vec![root.join("include")], target_folders(root, "include")].concat();
    let include = search.folder_with("cuda.h", &includes)?;

    let mut libraries = target_folders(root, "lib");
    libraries.extend(["lib64", &multiarch_folder(), "lib"].map(|folder| root.join(folder)));
    let (library, link_folder) = match search.folder_with("stubs/libcuda.so", &libraries) {
        Some(library) => (library.clone(), library.join("stubs")),
        None => {
            let link_folder = search.folder_with("libcuda.so", &env.library_folders())?;
            let library = libraries.into_iter().find(|folder| folder.is_dir());
            (library.unwrap_or_else(|| link_folder.clone()), link_folder)
        }
    };
    Some(Toolkit { root: root.to_owned(), nvcc, include, library, link_folder, version })
}

fn release(env: &Environment, nvcc: &Path) -> Result<Version, String> {
    let banner = env.run(nvcc, &["--version"])?;
    let parse = || {
        let (major, minor) = banner.split_once("release ")?.1.split(',').next()?.split_once('.')?;
        Some(Version::new(major.parse().ok()?, minor.trim().parse().ok()?))
    };
    match parse() {
        Some(version) if version >= Cuda::MINIMUM_VERSION => Ok(version),
        Some(version) => Err(format!("release {version} is older than {}", Cuda::MINIMUM_VERSION)),
        None => Err("`--version` names no release".to_owned()),
    }
}

fn host_compiler(env: &Environment, nvcc: &Path, search: &mut Search) -> Option<PathBuf> {
    let names: Vec<PathBuf> = match env.first_set(&COMPILER_VARIABLES) {
        Some((variable, name)) => {
            search.obey(variable);
            vec![name.to_owned()]
        }
        // The default compiler is often newer than nvcc allows, with an older one beside it.
        None => {
            let older = (8..=16).rev().map(|major| format!("g++-{major}"));
            let others = older.chain(["c++".to_owned(), "clang++".to_owned()]);
            let installed = others.filter(|name| env.program(name).is_some());
            ["g++".to_owned()].into_iter().chain(installed).map(PathBuf::from).collect()
        }
    };
    names.iter().find_map(|name| {
        // -ccbin also takes the folder that holds the compiler.
        let folder = (name.is_absolute() && name.is_dir()).then(|| name.clone());
        let compiler = folder.or_else(|| env.program(name)).ok_or("no such program".to_owned());
        let compiler = search.step(name.display(), compiler)?;
        // Preprocessing is enough: CUDA's headers are what refuses a compiler.
        let mut args = vec![OsStr::new("-ccbin"), compiler.as_os_str()];
        args.extend(["-E", "-x", "cu", "/dev/null", "-o", "/dev/null"].map(OsStr::new));
        let place = format!("{} -ccbin {}", nvcc.display(), compiler.display());
        search.step(place, env.run(nvcc, &args)).map(|_| compiler)
    })
}

fn driver(env: &Environment) -> Option<PathBuf> {
    let mut folders = env.loader_folders();
    // Images link libcuda.so.1 to the stub to please the linker; that is no driver.
    folders.retain(|folder| file_name(folder) != "stubs");
    locate("libcuda.so.1", &folders)
}

use std::path::{Path, PathBuf};

use crate::environment::{children, file_name};
use crate::search::Search;
use crate::{Environment, Error, pkg_config};

/// The verbs library of OFED or rdma-core.
#[derive(Clone, Debug)]
pub struct Ofed {
    include: PathBuf,
    library: PathBuf,
    version: Option<String>,
    devices: Vec<String>,
    missing_tools: Vec<&'static str>,
}

impl Ofed {
    /// The folder that holds `infiniband/verbs.h`.
    pub fn include(&self) -> &Path {
        &self.include
    }

    /// The folder that holds `libibverbs.so`.
    pub fn library(&self) -> &Path {
        &self.library
    }

    /// The version of libibverbs, such as `1.14.44.0`.
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    /// The kernel's RDMA devices that have an active port.
    pub fn devices(&self) -> &[String] {
        &self.devices
    }

    /// What the crate `ibverbs-sys` needs in order to build, and is not installed.
    #[doc(hidden)]
    pub fn missing_tools(&self) -> &[&'static str] {
        &self.missing_tools
    }
}

/// Finds libibverbs by pkg-config, or else on `CPATH`, `LIBRARY_PATH` and `LD_LIBRARY_PATH` or in
/// the system's folders.
pub fn ofed(env: &Environment) -> Result<Ofed, Error> {
    let mut search = Search::default();
    let (mut includes, mut libraries) = (env.include_folders(), env.library_folders());
    let package =
        search.step("pkg-config libibverbs", pkg_config::query(env, "libibverbs".as_ref()));
    let version = package.map(|(folders, version)| {
        // pkg-config leaves system folders out, so its own come first rather than alone.
        includes.splice(..0, folders.include);
        libraries.splice(..0, folders.library);
        version
    });
    let include = search.folder_with("infiniband/verbs.h", &includes);
    let library = search.folder_with("libibverbs.so", &libraries);
    let (Some(include), Some(library)) = (include, library) else {
        let advice = "Install libibverbs-dev (Debian, Ubuntu) or rdma-core-devel (Red Hat, SUSE).";
        return Err(search.fail("OFED or rdma-core", advice));
    };
    let version = version_in_file_name(&library).or(version);
    Ok(Ofed { include, library, version, devices: devices(env), missing_tools: missing_tools(env) })
}

fn version_in_file_name(library: &Path) -> Option<String> {
    let file = library.join("libibverbs.so").canonicalize().ok()?;
    let version = file_name(&file).strip_prefix("libibverbs.so.")?.to_owned();
    version.contains('.').then_some(version)
}

fn devices(env: &Environment) -> Vec<String> {
    let active = |port: &PathBuf| {
        std::fs::read_to_string(port.join("state")).is_ok_and(|state| state.contains("ACTIVE"))
    };
    let mut devices = children(&env.system("sys/class/infiniband"));
    devices.retain(|device| children(&device.join("ports")).iter().any(active));
    devices.iter().map(|device| file_name(device)).collect()
}

/// `ibverbs-sys` builds its own rdma-core with CMake, then runs bindgen over the headers.
fn missing_tools(env: &Environment) -> Vec<&'static str> {
    let program =
        |variable, name: &str| env.program(env.variable(variable).unwrap_or(name.as_ref()));
    let package = |name: &str| pkg_config::query(env, name.as_ref()).is_ok();
    let tools = [
        ("cc", env.variable("CC").is_some() || env.program("cc").is_some()),
        ("cmake", program("CMAKE", "cmake").is_some()),
        ("make", env.variable("CMAKE_GENERATOR").is_some() || env.program("make").is_some()),
        ("python3", env.program("python3").or_else(|| env.program("python")).is_some()),
        ("pkg-config", program("PKG_CONFIG", "pkg-config").is_some()),
        ("libnl-3", package("libnl-3.0")),
        ("libnl-route-3", package("libnl-route-3.0")),
        ("libclang", crate::internal::has_libclang(env)),
    ];
    tools.into_iter().filter(|(_, present)| !present).map(|(name, _)| name).collect()
}

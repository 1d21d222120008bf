use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::environment::file_name;
use crate::pkg_config::{self, Folders};
use crate::search::{Search, defined_number};
use crate::{Environment, Error};

/// An MPI library, as the crate `mpi` (rsmpi) will find it.
#[derive(Clone, Debug)]
pub struct Mpi {
    include: PathBuf,
    library: PathBuf,
    vendor: Option<&'static str>,
    version: Option<String>,
    wrapper: Option<PathBuf>,
    launcher: Option<PathBuf>,
}

impl Mpi {
    /// The folder that holds `mpi.h`.
    pub fn include(&self) -> &Path {
        &self.include
    }

    /// The folder that holds the library.
    pub fn library(&self) -> &Path {
        &self.library
    }

    /// `Open MPI`, `MPICH`, `Intel MPI`, `MVAPICH` or `Cray MPICH`, if it is one of them.
    pub fn vendor(&self) -> Option<&str> {
        self.vendor
    }

    /// The vendor's version.
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    /// The major version of the MPI standard that it implements.
    pub fn standard(&self) -> Option<u32> {
        defined_number(&self.include.join("mpi.h"), "MPI_VERSION")
    }

    /// The compiler wrapper, unless the library was found by pkg-config.
    pub fn wrapper(&self) -> Option<&Path> {
        self.wrapper.as_deref()
    }

    /// The program that starts ranks: the library's own `mpirun` or `mpiexec`, or else `srun`.
    pub fn launcher(&self) -> Option<&Path> {
        self.launcher.as_deref()
    }
}

/// Finds MPI in rsmpi's order: `MPI_PKG_CONFIG`, `CRAY_MPICH_DIR`, `MPICC`, the `mpicc` on `PATH`,
/// then pkg-config's `mpich` and `ompi`.
pub fn mpi(env: &Environment) -> Result<Mpi, Error> {
    let mut search = Search::default();
    find(env, &mut search).ok_or_else(|| {
        let advice = "Install openmpi-bin and libopenmpi-dev, load your site's MPI module, \
                      or set MPICC.";
        search.fail("MPI", advice)
    })
}

fn find(env: &Environment, search: &mut Search) -> Option<Mpi> {
    const VARIABLES: [&str; 3] = ["MPI_PKG_CONFIG", "CRAY_MPICH_DIR", "MPICC"];
    let Some((variable, value)) = env.first_set(&VARIABLES) else {
        search.miss(VARIABLES.join(", "), "not set");
        return by_wrapper(env, "mpicc".as_ref(), search)
            .or_else(|| by_package(env, "mpich".as_ref(), search))
            .or_else(|| by_package(env, "ompi".as_ref(), search));
    };
    search.obey(variable);
    match variable {
        "MPICC" => by_wrapper(env, value, search),
        "CRAY_MPICH_DIR" => by_package(env, value.join("lib/pkgconfig/mpich.pc").as_ref(), search),
        _ => by_package(env, value.as_ref(), search),
    }
}

fn by_wrapper(env: &Environment, name: &Path, search: &mut Search) -> Option<Mpi> {
    let wrapper = search.step(name.display(), env.program(name).ok_or("no such program".into()))?;
    let folders = env.run(&wrapper, &["-show"]).and_then(|flags| Folders::from_flags(&flags));
    let folders = search.step(format!("{} -show", wrapper.display()), folders)?;
    describe(env, folders, Some(wrapper), search)
}

fn by_package(env: &Environment, package: &OsStr, search: &mut Search) -> Option<Mpi> {
    let place = format!("pkg-config {}", package.display());
    let (folders, version) = search.step(place, pkg_config::query(env, package))?;
    let mpi = describe(env, folders, None, search)?;
    Some(Mpi { version: mpi.version.or(Some(version)), ..mpi })
}

fn describe(
    env: &Environment,
    folders: Folders,
    wrapper: Option<PathBuf>,
    search: &mut Search,
) -> Option<Mpi> {
    let include =
        search.folder_with("mpi.h", &[folders.include, env.include_folders()].concat())?;
    let libraries = [folders.library, env.library_folders()].concat();
    let is_mpi = |name: String| {
        name.starts_with("libmpi") && (name.ends_with(".so") || name.ends_with(".a"))
    };
    let library = libraries.into_iter().find(|folder| {
        let files = crate::environment::children(folder);
        files.iter().any(|file| is_mpi(file_name(file)) && file.is_file())
            || search.has(folder, "libmpi.so")
    })?;
    let (vendor, version) = identify(&include.join("mpi.h")).unzip();
    let launcher = launcher(env, wrapper.as_deref(), &include);
    Some(Mpi { include, library, vendor, version, wrapper, launcher })
}

fn identify(header: &Path) -> Option<(&'static str, String)> {
    let part = |part| defined_number(header, &format!("OMPI_{part}_VERSION"));
    if let (Some(major), Some(minor), Some(patch)) = (part("MAJOR"), part("MINOR"), part("RELEASE"))
    {
        return Some(("Open MPI", format!("{major}.{minor}.{patch}")));
    }
    // The others descend from MPICH and define its macro too, so it comes last.
    let vendors = [
        ("Intel MPI", "I_MPI_VERSION"),
        ("Cray MPICH", "CRAY_MPICH_VERSION"),
        ("MVAPICH", "MVAPICH_VERSION"),
        ("MVAPICH", "MVAPICH2_VERSION"),
        ("MPICH", "MPICH_VERSION"),
    ];
    vendors.into_iter().find_map(|(vendor, name)| {
        Some((vendor, crate::search::defined(header, name)?.trim_matches('"').to_owned()))
    })
}

/// Another library's launcher starts ranks that each believe they are alone, so look close by first.
fn launcher(env: &Environment, wrapper: Option<&Path>, include: &Path) -> Option<PathBuf> {
    // Debian installs several libraries side by side, as mpicc.mpich and mpirun.mpich.
    let suffix = wrapper.and_then(Path::extension).unwrap_or_default();
    let beside = wrapper.and_then(Path::parent).map(Path::to_owned);
    let own = beside.into_iter().chain(include.parent().map(|prefix| prefix.join("bin")));
    let own = own.flat_map(|bin| ["mpirun", "mpiexec"].map(|n| bin.join(n).with_extension(suffix)));
    own.chain(["mpirun", "mpiexec", "srun"].map(PathBuf::from)).find_map(|name| env.program(name))
}

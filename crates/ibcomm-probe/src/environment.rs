use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The machine as a probe sees it: its variables, and the root of its system folders.
#[derive(Clone)]
pub struct Environment {
    variables: BTreeMap<OsString, OsString>,
    root: PathBuf,
}

impl Environment {
    /// This process's variables and this machine's folders.
    pub fn current() -> Self {
        Self { variables: env::vars_os().collect(), root: "/".into() }
    }

    /// No variables, and system folders such as `/usr/include` taken from under `root`.
    ///
    /// Paths in variables that are added later are used as they stand.
    #[doc(hidden)]
    pub fn rooted(root: impl Into<PathBuf>) -> Self {
        Self { variables: BTreeMap::new(), root: root.into() }
    }

    /// Sets a variable. An empty value is an unset one.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// A variable's value, unless it is unset or blank.
    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        let value = self.variables.get(OsStr::new(name))?;
        let value = value.to_str().map_or(value.as_os_str(), |text| text.trim().as_ref());
        (!value.is_empty()).then_some(value)
    }

    /// The executable that `name` stands for: a path, or a name on `PATH`.
    pub fn program(&self, name: impl AsRef<Path>) -> Option<PathBuf> {
        let name = name.as_ref();
        if name.components().count() > 1 {
            return is_executable(name).then(|| absolute(name));
        }
        self.folders("PATH").iter().map(|folder| folder.join(name)).find(|path| is_executable(path))
    }

    /// The first of `names` that is set, and its value.
    pub(crate) fn first_set(&self, names: &[&'static str]) -> Option<(&'static str, &Path)> {
        names.iter().find_map(|&name| Some((name, Path::new(self.variable(name)?))))
    }

    /// The folders in a list such as `PATH`.
    pub(crate) fn folders(&self, name: &str) -> Vec<PathBuf> {
        let folders = self.variable(name).into_iter().flat_map(env::split_paths);
        folders.filter(|folder| !folder.as_os_str().is_empty()).map(|f| absolute(&f)).collect()
    }

    /// A system folder, written without its leading slash.
    pub(crate) fn system(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path)
    }

    /// Where the C compiler looks for headers.
    pub(crate) fn include_folders(&self) -> Vec<PathBuf> {
        let mut folders = [self.folders("CPATH"), self.folders("C_INCLUDE_PATH")].concat();
        folders.extend(["usr/local/include", "usr/include"].map(|path| self.system(path)));
        folders
    }

    /// Where the dynamic loader looks for libraries.
    pub(crate) fn loader_folders(&self) -> Vec<PathBuf> {
        let mut folders = self.folders("LD_LIBRARY_PATH");
        let multiarch = format!("usr/{}", multiarch_folder());
        let system = ["usr/local/lib64", "usr/local/lib", &multiarch, "usr/lib64", "usr/lib"];
        folders.extend(system.map(|path| self.system(path)));
        for file in children(&self.system("etc/ld.so.conf.d")) {
            let text = std::fs::read_to_string(file).unwrap_or_default();
            let listed = text.lines().filter_map(|line| line.trim().strip_prefix('/'));
            folders.extend(listed.map(|path| self.system(path)));
        }
        folders
    }

    /// Where a library to link against may be.
    pub(crate) fn library_folders(&self) -> Vec<PathBuf> {
        [self.folders("LIBRARY_PATH"), self.loader_folders()].concat()
    }

    /// A command that sees these variables and no others.
    pub(crate) fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.variables).stdin(Stdio::null());
        command
    }

    /// What a program prints, or the line that best says why it failed.
    pub(crate) fn run<A: AsRef<OsStr>>(
        &self,
        program: &Path,
        args: &[A],
    ) -> Result<String, String> {
        let output = self.command(program).args(args).env("LC_ALL", "C").output();
        let output = output.map_err(|error| error.to_string())?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        let errors = String::from_utf8_lossy(&output.stderr);
        let mut lines = errors.lines().map(str::trim).filter(|line| !line.is_empty());
        let line = lines.clone().find(|line| line.contains("error")).or_else(|| lines.next());
        Err(line.map_or_else(|| output.status.to_string(), str::to_owned))
    }
}

// Variables can hold secrets, so they stay out of logs.
impl std::fmt::Debug for Environment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Environment").field("root", &self.root).finish_non_exhaustive()
    }
}

/// Debian's library folder under a prefix.
pub(crate) fn multiarch_folder() -> String {
    format!("lib/{}-linux-gnu", env::consts::ARCH)
}

/// A folder's entries in order of name; none if it can't be read.
pub(crate) fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// A path's last component, as text.
pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// What a probe returns is used from other working folders.
pub(crate) fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

fn is_executable(path: &Path) -> bool {
    let Ok(metadata) = path.metadata() else { return false };
    #[cfg(unix)]
    if std::os::unix::fs::PermissionsExt::mode(&metadata.permissions()) & 0o111 == 0 {
        return false;
    }
    metadata.is_file()
}

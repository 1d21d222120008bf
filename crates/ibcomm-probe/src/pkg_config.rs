//! Runs pkg-config directly: the crate of that name reads the process's own variables.

use std::ffi::OsStr;
use std::path::PathBuf;

use crate::Environment;

/// The folders that a compiler's command line names.
pub(crate) struct Folders {
    pub include: Vec<PathBuf>,
    pub library: Vec<PathBuf>,
}

impl Folders {
    pub fn from_flags(flags: &str) -> Result<Self, String> {
        let words = shlex::split(flags).ok_or("its flags have an unclosed quote")?;
        let after =
            |flag| words.iter().filter_map(|w| w.strip_prefix(flag)).map(Into::into).collect();
        Ok(Self { include: after("-I"), library: after("-L") })
    }
}

/// The folders and version of a package, given by name or as the path of a `.pc` file.
pub(crate) fn query(env: &Environment, package: &OsStr) -> Result<(Folders, String), String> {
    let name = env.variable("PKG_CONFIG").unwrap_or("pkg-config".as_ref());
    let program = env.program(name).ok_or_else(|| format!("{} is not on PATH", name.display()))?;
    let flags = env.run(&program, &["--cflags".as_ref(), "--libs".as_ref(), package])?;
    let version = env.run(&program, &["--modversion".as_ref(), package])?;
    Ok((Folders::from_flags(&flags)?, version.trim().to_owned()))
}

//! Where things are kept.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The checkout.
pub fn workspace() -> PathBuf {
    // Cargo sets it again for `cargo run`, which still holds once the checkout has moved.
    let xtask = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&xtask).parent().unwrap_or(Path::new(".")).to_owned()
}

/// A folder of xtask's own under Cargo's target folder, created if need be.
pub fn output(name: &str) -> Result<PathBuf> {
    let program = env::current_exe()?;
    let target = program.ancestors().nth(2).context("xtask is not in a target folder")?;
    let folder = target.join("xtask").join(name);
    std::fs::create_dir_all(&folder).with_context(|| format!("creating {}", folder.display()))?;
    Ok(folder)
}

/// The user's cache, for what can be made again.
pub fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Ok(base.map_or_else(|| home().map(|home| home.join(".cache")), Ok)?.join("ibcomm"))
}

/// Where `setup` puts a tool for this user. The CUDA probe looks here too.
pub fn tool(name: &str) -> Result<PathBuf> {
    Ok(home()?.join(".local/share/ibcomm").join(name))
}

fn home() -> Result<PathBuf> {
    env::home_dir().context("HOME is not set")
}

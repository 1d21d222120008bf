//! From what Cargo built to the files under a prefix.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::machine::Feature;
use crate::{folders, interrupt, process};

pub const SONAME: &str = "libibcomm.so.1";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const DROP_IN: &str = "libibcomm_pmpi.so";

/// The folder of the C library's crate.
pub fn sources() -> PathBuf {
    folders::workspace().join("crates/ibcomm-capi")
}

/// The files that one build made.
pub struct Built(Vec<PathBuf>);

impl Built {
    pub fn by(mut cargo: Command) -> Result<Self> {
        println!("$ {}", process::shell_line(&cargo));
        cargo.arg("--message-format=json-render-diagnostics");
        let messages = process::read(&mut cargo).context("the build failed")?;
        let files = messages.lines().filter_map(|line| {
            let mut message: Value = serde_json::from_str(line).ok()?;
            serde_json::from_value::<Vec<PathBuf>>(message["filenames"].take()).ok()
        });
        Ok(Self(files.flatten().collect()))
    }

    fn file(&self, name: &str) -> Result<&Path> {
        let found = self.0.iter().find(|file| file.ends_with(name));
        found.map(PathBuf::as_path).with_context(|| format!("the build made no {name}"))
    }

    /// Lays out a build of `features`, and returns the files. Each replaces its old one in one step,
    /// since a running job may have that mapped.
    pub fn install(&self, prefix: &Path, features: &[Feature]) -> Result<Vec<PathBuf>> {
        let _deferred = interrupt::defer();
        fs::create_dir_all(prefix)?;
        let work = tempfile::Builder::new().prefix(".unfinished-").tempdir_in(prefix)?;
        let mut installed = Vec::new();
        let mut add = |name: &str, make: &dyn Fn(&Path) -> Result<()>| {
            let target = prefix.join(name);
            replace(&target, make).with_context(|| format!("installing {}", target.display()))?;
            installed.push(target);
            anyhow::Ok(())
        };
        let copy = |from: &Path, to: &Path, mode| {
            fs::copy(from, to)?;
            Ok(fs::set_permissions(to, Permissions::from_mode(mode))?)
        };

        let shared = self.file("libibcomm_capi.so")?;
        let archive = seal(self.file("libibcomm_capi.a")?, &exports(shared)?, work.path())?;
        add("bin/ibcomm", &|to| copy(self.file("ibcomm")?, to, 0o755))?;
        add("include/ibcomm.h", &|to| copy(&sources().join("include/ibcomm.h"), to, 0o644))?;
        add(&format!("lib/{SONAME}"), &|to| copy(shared, to, 0o755))?;
        add("lib/libibcomm.so", &|to| Ok(symlink(SONAME, to)?))?;
        add("lib/libibcomm.a", &|to| copy(&archive, to, 0o644))?;
        if features.contains(&Feature::Mpi) {
            add(&format!("lib/{DROP_IN}"), &|to| copy(self.file(DROP_IN)?, to, 0o755))?;
        }
        for (folder, name, separator) in [
            ("pkgconfig", "ibcomm.pc", " "),
            ("cmake/ibcomm", "ibcomm-config.cmake", ";"),
            ("cmake/ibcomm", "ibcomm-config-version.cmake", ";"),
        ] {
            let text = fs::read_to_string(sources().join(format!("package/{name}.in")))?
                .replace("@VERSION@", VERSION)
                .replace("@SONAME@", SONAME)
                .replace("@SYSTEM_LIBRARIES@", &system_libraries(features).join(separator));
            let filled = work.path().join(name);
            fs::write(&filled, text)?;
            add(&format!("lib/{folder}/{name}"), &|to| copy(&filled, to, 0o644))?;
        }
        let license = folders::workspace().join("LICENSE");
        add("share/doc/ibcomm/LICENSE", &|to| copy(&license, to, 0o644))?;
        Ok(installed)
    }
}

fn replace(target: &Path, make: &dyn Fn(&Path) -> Result<()>) -> Result<()> {
    let folder = target.parent().context("it has no folder")?;
    fs::create_dir_all(folder)?;
    let work = tempfile::Builder::new().prefix(".unfinished-").tempdir_in(folder)?;
    make(&work.path().join("new"))?;
    Ok(fs::rename(work.path().join("new"), target)?)
}

/// What the static library needs of the system, beside the C library.
fn system_libraries(features: &[Feature]) -> Vec<&'static str> {
    let sdks = [(Feature::Verbs, "-libverbs"), (Feature::Cuda, "-lcuda")];
    let sdks = sdks.into_iter().filter(|(feature, _)| features.contains(feature));
    sdks.map(|(_, flag)| flag).chain(["-lutil", "-lrt", "-lpthread", "-lm", "-ldl"]).collect()
}

/// The symbols that a library or a program offers to others.
pub fn exports(file: &Path) -> Result<Vec<String>> {
    let mut nm = Command::new("nm");
    nm.args(["--defined-only", "--extern-only", "--portability"]);
    nm.args(file.extension().is_none_or(|it| it != "a").then_some("--dynamic"));
    let listing = process::read(nm.arg(file))?;
    // An archive's listing also has a heading for each member.
    let symbols = listing.lines().filter(|line| !line.ends_with(':'));
    Ok(symbols.filter_map(|line| Some(line.split_once(' ')?.0.to_owned())).collect())
}

/// Cargo's archive offers every symbol of Rust's runtime and of the dependencies, which would clash
/// with a program's own. This makes one in `work` that has a single object, and only `symbols`.
fn seal(archive: &Path, symbols: &[String], work: &Path) -> Result<PathBuf> {
    let tool = |name| {
        let mut tool = Command::new(name);
        tool.current_dir(work);
        tool
    };
    let mut ld = tool("ld");
    // A section that stayed in a group could be dropped for another Rust library's copy.
    ld.args(["--relocatable", "--gc-sections", "--force-group-allocation", "-o", "ibcomm.o"]);
    ld.args(symbols.iter().map(|symbol| format!("--require-defined={symbol}")));
    process::read(ld.arg(archive))?;
    let mut objcopy = tool("objcopy");
    objcopy.args(symbols.iter().map(|symbol| format!("--keep-global-symbol={symbol}")));
    objcopy.args(["--strip-debug", "--remove-section=.llvm*", "ibcomm.o"]);
    process::read(&mut objcopy)?;
    process::read(tool("ar").args(["rcsD", "libibcomm.a", "ibcomm.o"]))?;
    Ok(work.join("libibcomm.a"))
}

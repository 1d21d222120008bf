use std::fmt::Debug;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use ibcomm_probe::{Environment, Error};

/// A machine's root folder, with spaces in its name.
pub struct Tree {
    _folder: tempfile::TempDir,
    root: PathBuf,
}

impl Tree {
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("a machine ").tempdir().unwrap();
        Self { root: folder.path().canonicalize().unwrap(), _folder: folder }
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.join(relative)
    }

    pub fn env(&self) -> Environment {
        Environment::rooted(&self.root).with("PATH", self.path("usr/bin"))
    }

    pub fn file(&self, relative: &str, text: &str) -> &Self {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        self
    }

    pub fn link(&self, relative: &str, target: &str) -> &Self {
        self.file(relative, "").remove(relative);
        std::os::unix::fs::symlink(self.path(target), self.path(relative)).unwrap();
        self
    }

    pub fn remove(&self, relative: &str) -> &Self {
        fs::remove_file(self.path(relative)).unwrap();
        self
    }

    /// A shell script, in which `$ROOT` is the tree.
    pub fn program(&self, relative: &str, script: &str) -> &Self {
        let text = format!("#!/bin/sh\nROOT='{}'\n{script}\n", self.root.display());
        self.file("draft", &text).file(relative, "").remove(relative);
        // Another process writes it: a file that any thread's child has open can't be executed.
        let status =
            Command::new("install").args([self.path("draft"), self.path(relative)]).status();
        assert!(status.unwrap().success());
        self
    }

    /// A pkg-config that knows one package, installed under `prefix`.
    pub fn pkg_config(&self, package: &str, prefix: &str) -> &Self {
        let script = format!(
            r#"case "$*" in
            "--modversion {package}") echo 4.5.6 ;;
            "--cflags --libs {package}") echo "-I'$ROOT/{prefix}/include' -L'$ROOT/{prefix}/lib' -lx" ;;
            *) echo "no such package" >&2; exit 1 ;;
            esac"#
        );
        self.program("usr/bin/pkg-config", &script)
    }
}

/// Asserts that a probe failed, whom it blames, and what its message says.
#[track_caller]
pub fn check_error<T: Debug>(result: Result<T, Error>, blames: Option<&str>, says: &[&str]) {
    let error = result.unwrap_err();
    let message = error.to_string();
    assert_eq!(error.bad_override, blames, "{message}");
    for part in says {
        assert!(message.contains(part), "no `{part}` in:\n{message}");
    }
}

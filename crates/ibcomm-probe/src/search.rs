use std::path::{Path, PathBuf};

use crate::{Attempt, Error};

/// The record of one probe's misses, which becomes its error.
#[derive(Default)]
pub(crate) struct Search {
    tried: Vec<Attempt>,
    bad_override: Option<&'static str>,
}

impl Search {
    pub fn miss(&mut self, place: impl ToString, problem: impl ToString) {
        let attempt = Attempt { place: place.to_string(), problem: problem.to_string() };
        if !self.tried.contains(&attempt) {
            self.tried.push(attempt);
        }
    }

    /// Blames a failure from here on upon `variable`.
    pub fn obey(&mut self, variable: &'static str) {
        self.bad_override = Some(variable);
    }

    /// The first of `folders` that holds `file`.
    pub fn folder_with(&mut self, file: &str, folders: &[PathBuf]) -> Option<PathBuf> {
        folders.iter().find(|folder| self.has(folder, file)).cloned()
    }

    pub fn has(&mut self, folder: &Path, file: &str) -> bool {
        let path = folder.join(file);
        if path.is_file() {
            return true;
        }
        let problem = if path.is_symlink() {
            format!("{file} is a broken link")
        } else if folder.is_dir() {
            format!("no {file}")
        } else {
            "no such folder".to_owned()
        };
        self.miss(folder.display(), problem);
        false
    }

    /// The value of a step that worked; a step that failed is recorded.
    pub fn step<T>(&mut self, place: impl ToString, result: Result<T, String>) -> Option<T> {
        result.map_err(|problem| self.miss(place, problem)).ok()
    }

    pub fn fail(self, wanted: &'static str, advice: &'static str) -> Error {
        Error { wanted, bad_override: self.bad_override, tried: self.tried, advice }
    }
}

/// The path of `file` in the first of `folders` that holds it, where a miss is no error.
pub(crate) fn locate(file: &str, folders: &[PathBuf]) -> Option<PathBuf> {
    folders.iter().map(|folder| folder.join(file)).find(|path| path.is_file())
}

/// The first word of a macro's value in a C header.
pub(crate) fn defined(header: &Path, name: &str) -> Option<String> {
    let text = std::fs::read(header).ok()?;
    String::from_utf8_lossy(&text).lines().find_map(|line| {
        let mut words = line.trim_start().strip_prefix('#')?.split_whitespace();
        (words.next()? == "define" && words.next()? == name)
            .then(|| words.next().map(Into::into))?
    })
}

/// The number that a C header gives to a macro.
pub(crate) fn defined_number(header: &Path, name: &str) -> Option<u32> {
    defined(header, name)?.parse().ok()
}

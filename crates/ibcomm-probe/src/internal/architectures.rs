//! The GPUs to compile for, as nvcc, CMake and PyTorch spell them.

use std::collections::BTreeSet;
use std::str::FromStr;

use crate::Version;

/// Each runs on later GPUs of its family too: code for 80 serves 86 and 89.
const COMMON: [u32; 6] = [70, 75, 80, 90, 100, 120];

/// The newest toolkit that [`supports`] knows. Later ones judge new architectures themselves.
const NEWEST_KNOWN: Version = Version::new(13, 0);

/// What to generate code for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Architectures {
    /// The common ones that the toolkit supports, and PTX for the newest of them.
    #[default]
    Common,
    /// The GPUs of the building machine.
    Native,
    /// All that the toolkit supports.
    All,
    /// The first of each family.
    AllMajor,
    /// These.
    Listed(BTreeSet<Target>),
}

/// One kind of code for one architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    number: u32,
    /// `a` or `f`: code that uses features which later GPUs may lack.
    suffix: &'static str,
    ptx: bool,
}

impl FromStr for Architectures {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        match text.as_str() {
            "common" | "default" => return Ok(Self::Common),
            "native" => return Ok(Self::Native),
            "all" => return Ok(Self::All),
            "all-major" => return Ok(Self::AllMajor),
            _ => {}
        }
        let mut targets = BTreeSet::new();
        let mut plain = true;
        for word in text.split([',', ';', ' ', '\t']).filter(|word| !word.is_empty()) {
            let (name, kinds) = split_kinds(word);
            plain &= kinds.is_none();
            let (number, suffix) = number(name).ok_or_else(|| {
                format!("`{word}` is no architecture; write `native`, `80;90` or `8.0,9.0`")
            })?;
            targets.extend(kinds.unwrap_or(&[false]).iter().map(|&ptx| Target {
                number,
                suffix,
                ptx,
            }));
        }
        if targets.is_empty() {
            return Err("it lists no architecture".to_owned());
        }
        Ok(Self::Listed(if plain { with_newest_ptx(targets) } else { targets }))
    }
}

impl Architectures {
    /// nvcc's flags for them. With `lto`, machine code has its intermediate form beside it.
    pub(super) fn flags(&self, toolkit: Version, lto: bool) -> Result<Vec<String>, String> {
        let keyword = |name: &str| match lto {
            true => {
                Err(format!("link-time optimisation needs a list of architectures, not `{name}`"))
            }
            false => Ok(vec![format!("-arch={name}")]),
        };
        let targets = match self {
            Self::Native => return keyword("native"),
            Self::All => return keyword("all"),
            Self::AllMajor => return keyword("all-major"),
            Self::Listed(targets) => targets.clone(),
            Self::Common => {
                let numbers = COMMON.into_iter().filter(|&number| supports(toolkit, number));
                with_newest_ptx(
                    numbers.map(|number| Target { number, suffix: "", ptx: false }).collect(),
                )
            }
        };
        let flag = |Target { number, suffix, ptx }| {
            if !supports(toolkit, number) {
                return Err(format!("CUDA {toolkit} can't compile for architecture {number}"));
            }
            let name = format!("{number}{suffix}");
            let code = match (ptx, lto) {
                (true, _) => format!("compute_{name}"),
                (false, false) => format!("sm_{name}"),
                (false, true) => format!("[sm_{name},lto_{name}]"),
            };
            Ok(format!("-gencode=arch=compute_{name},code={code}"))
        };
        targets.into_iter().map(flag).collect()
    }
}

/// PTX is what lets the driver run the kernels on GPUs newer than any listed.
fn with_newest_ptx(mut targets: BTreeSet<Target>) -> BTreeSet<Target> {
    if let Some(&newest) = targets.last() {
        targets.insert(Target { ptx: true, suffix: "", ..newest });
    }
    targets
}

/// A word's architecture and, if it says so, whether each wanted form is PTX.
fn split_kinds(word: &str) -> (&str, Option<&'static [bool]>) {
    if let Some(name) = word.strip_suffix("+ptx") {
        (name, Some(&[false, true]))
    } else if let Some(name) = word.strip_suffix("-real") {
        (name, Some(&[false]))
    } else if let Some(name) = word.strip_suffix("-virtual").or(word.strip_prefix("compute_")) {
        (name, Some(&[true]))
    } else {
        (word, None)
    }
}

fn number(name: &str) -> Option<(u32, &'static str)> {
    let name = name.strip_prefix("sm_").or(name.strip_prefix("sm")).unwrap_or(name);
    let (digits, suffix) =
        ["a", "f", ""].into_iter().find_map(|suffix| Some((name.strip_suffix(suffix)?, suffix)))?;
    let digits = match digits.split_once('.') {
        Some((major, minor)) if minor.len() == 1 => format!("{major}{minor}"),
        _ => digits.to_owned(),
    };
    digits.parse().ok().filter(|number| (30..1000).contains(number)).map(|number| (number, suffix))
}

fn supports(toolkit: Version, number: u32) -> bool {
    let since = |major, minor| toolkit >= Version::new(major, minor);
    match number {
        35 | 37 => !since(12, 0),
        50 | 52 | 53 | 60 | 61 | 62 | 70 | 72 => !since(13, 0),
        75 | 80 | 86 | 87 | 89 | 90 => true,
        100 | 120 => since(12, 8),
        101 => since(12, 8) && !since(13, 0),
        103 | 121 => since(12, 9),
        88 | 110 => since(13, 0),
        _ => toolkit > NEWEST_KNOWN,
    }
}

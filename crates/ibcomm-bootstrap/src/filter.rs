//! Lists that narrow the choice of interfaces and adapters.

use std::fmt;
use std::str::FromStr;

/// Names to allow (`eth0,ib1`, `mlx5_0:1,mlx5_2`), or after a `^` names to exclude
/// (`^docker0,virbr0`). The default allows everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NameFilter {
    excludes: bool,
    entries: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Entry {
    name: String,
    port: Option<u8>,
}

/// Why a text is not a [`NameFilter`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{entry:?} {problem}")]
pub struct NameFilterError {
    entry: String,
    problem: &'static str,
}

impl NameFilter {
    /// Whether a port of a device may be used. With no port: whether any part of it may.
    pub fn allows(&self, name: &str, port: Option<u8>) -> bool {
        let listed = self.entries.iter().any(|entry| {
            if !entry.name.eq_ignore_ascii_case(name) {
                // An interface's alias, such as `eth0:1`, reads like a port.
                return entry.to_string().eq_ignore_ascii_case(name);
            }
            match (entry.port, port) {
                (None, _) => true,
                (Some(listed), Some(port)) => listed == port,
                (Some(_), None) => !self.excludes,
            }
        });
        self.is_empty() || listed != self.excludes
    }

    /// Whether it names nothing, and so allows everything.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

impl FromStr for NameFilter {
    type Err = NameFilterError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let excludes = text.trim_start().starts_with('^');
        let mut entries = Vec::new();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let error = |problem| NameFilterError { entry: entry.to_owned(), problem };
            let unmarked = entry.strip_prefix('^').filter(|_| excludes).unwrap_or(entry);
            let (name, port) = match unmarked.split_once(':') {
                Some((name, port)) => (name.trim(), Some(port.trim().parse())),
                None => (unmarked.trim(), None),
            };
            let port =
                port.transpose().map_err(|_| error("needs a port number after the colon"))?;
            if name.is_empty() {
                return Err(error("lacks a name"));
            } else if name.contains('^') {
                return Err(error(
                    "has a misplaced ^: one at the very start excludes the whole list",
                ));
            } else if name.contains(char::is_whitespace) {
                return Err(error("is not one name: put commas between names"));
            }
            entries.push(Entry { name: name.to_owned(), port });
        }
        Ok(NameFilter { excludes, entries })
    }
}

impl fmt::Display for NameFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries: Vec<_> = self.entries.iter().map(Entry::to_string).collect();
        write!(f, "{}{}", if self.excludes { "^" } else { "" }, entries.join(","))
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => write!(f, "{}:{port}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn allows_and_excludes() {
        for (filter, name, port, expected) in [
            (" , ", "eth0", None, true),
            (" ETH0 , ib1,", "eth0", None, true),
            ("eth0,ib1", "eth01", None, false),
            ("eth0:1", "eth0:1", None, true),
            ("mlx5_0:1,mlx5_2", "mlx5_0", Some(1), true),
            ("mlx5_0:1,mlx5_2", "mlx5_0", Some(2), false),
            ("mlx5_0:1,mlx5_2", "mlx5_0", None, true),
            ("mlx5_0:1,mlx5_2", "mlx5_2", Some(2), true),
            ("^ docker0,virbr0", "virbr0", None, false),
            ("^docker0,^virbr0", "virbr0", None, false),
            ("^docker0", "eth0", None, true),
            ("^mlx5_0:1", "mlx5_0", Some(1), false),
            ("^mlx5_0:1", "mlx5_0", Some(2), true),
            ("^mlx5_0:1", "mlx5_0", None, true),
        ] {
            let allowed = filter.parse::<NameFilter>().unwrap().allows(name, port);
            assert_eq!(allowed, expected, "{filter:?} on {name} {port:?}");
        }
    }

    #[test]
    fn says_what_is_wrong() {
        for (text, problem) in [
            ("^", "lacks a name"),
            ("mlx5_0:x", "port number"),
            ("mlx5_0:256", "port number"),
            ("eth0,^ib0", "misplaced ^"),
            ("eth0 ib0", "commas"),
        ] {
            let error = text.parse::<NameFilter>().unwrap_err().to_string();
            assert!(error.contains(problem), "{text:?}: {error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_is_refused_or_prints_as_itself(text in "[a1é:, ^]{0,8}") {
            if let Ok(filter) = text.parse::<NameFilter>() {
                prop_assert_eq!(filter.to_string().parse(), Ok(filter));
            }
        }
    }
}

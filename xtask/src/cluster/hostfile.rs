//! Reads the host lists of Open MPI, MPICH and PBS.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// A name or an IPv4 address, perhaps after `user@`.
    pub name: String,
    /// How many ranks it has room for.
    pub slots: usize,
}

pub fn read(path: &Path) -> Result<Vec<Host>> {
    let text = std::fs::read_to_string(path).map_err(Into::into);
    text.and_then(|text| parse(&text)).with_context(|| format!("hostfile {}", path.display()))
}

/// The hosts in order of first mention. The slots of a host that is repeated add up.
fn parse(text: &str) -> Result<Vec<Host>> {
    let (mut hosts, mut places) = (Vec::<Host>::new(), HashMap::new());
    for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        let line = line.split('#').next().unwrap_or_default().trim();
        if line.is_empty() {
            continue;
        }
        let host = parse_line(line).with_context(|| format!("line {}", index + 1))?;
        let place = *places.entry(host.name.to_lowercase()).or_insert(hosts.len());
        match hosts.get_mut(place) {
            Some(known) => known.slots += host.slots,
            None => hosts.push(host),
        }
    }
    ensure!(!hosts.is_empty(), "it names no host");
    Ok(hosts)
}

fn parse_line(line: &str) -> Result<Host> {
    let (first, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    ensure!(first.matches(':').count() < 2, "launchers take no IPv6 address; name the host");
    let (name, mut slots) = first.split_once(':').map_or((first, None), |(a, b)| (a, Some(b)));
    // The name goes to ssh, to which a leading dash would be an option.
    let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@".contains(c));
    ensure!(is_name, "`{name}` is not a host name; write one host a line");

    let rest = rest.split('=').map(str::trim).collect::<Vec<_>>().join("=").to_lowercase();
    for word in rest.split_whitespace() {
        match word.split_once('=') {
            Some(("slots" | "cpu" | "count", count)) => slots = Some(count),
            Some(("max_slots" | "max-slots", count)) => slots = slots.or(Some(count)),
            None if word.bytes().all(|byte| byte.is_ascii_digit()) => slots = Some(word),
            _ => bail!("can't use `{word}`; write `host`, `host:4` or `host slots=4`"),
        }
    }
    let slots = slots.unwrap_or("1");
    let count = slots.parse::<std::num::NonZeroU16>();
    let count = count.with_context(|| format!("`{slots}` is not a number of slots"))?;
    Ok(Host { name: name.to_owned(), slots: count.get().into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(text: &str) -> String {
        let show = |host: &Host| format!("{}:{}", host.name, host.slots);
        match parse(text) {
            Ok(hosts) => hosts.iter().map(show).collect::<Vec<_>>().join(","),
            Err(error) => format!("{error:#}"),
        }
    }

    #[test]
    fn every_launchers_form_is_read() {
        assert_eq!(check("\u{feff}# rack 1\r\n\r\na slots=4 # big\r\n\tb:2\r\nc"), "a:4,b:2,c:1");
        assert_eq!(check("n2\nn2\nn1\nN2\n"), "n2:3,n1:1");
        assert_eq!(check("a SLOTS = 2 max_slots=8\nb max_slots=3\nc 5"), "a:2,b:3,c:5");
        assert_eq!(check("me@10.0.0.1:2"), "me@10.0.0.1:2");
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, message) in [
            ("# nothing\n", "it names no host"),
            ("a\nb slots=0", "line 2: `0` is not a number of slots"),
            ("a:many", "line 1: `many` is not a number of slots"),
            ("a slot=2", "line 1: can't use `slot=2`"),
            ("a b", "line 1: can't use `b`"),
            ("a,b", "line 1: `a,b` is not a host name"),
            ("-v", "line 1: `-v` is not a host name"),
            ("fd00::1", "line 1: launchers take no IPv6 address"),
        ] {
            assert!(check(text).starts_with(message), "{text}: {}", check(text));
        }
    }
}

//! Hosts as network namespaces on a bridge, which joins them to each other and to nothing else.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::namespace::Namespace;
use crate::process;

pub struct Bridge {
    pub hosts: Vec<Namespace>,
    /// Host `i` hangs on its `port<i>`.
    pub switch: Namespace,
}

/// The same as in the Soft-RoCE guests.
pub fn address(host: usize) -> String {
    format!("192.0.2.{}", host + 1)
}

impl Bridge {
    /// `rate` limits what each host sends, in bits per second.
    pub fn new(count: usize, rate: Option<u64>) -> Result<Self> {
        let switch = Namespace::new("switch", None)?;
        switch.run("ip", "link add bridge0 up type bridge")?;
        let mut hosts = Vec::new();
        for index in 0..count {
            let host = Namespace::new(&format!("host{index}"), Some(&switch))?;
            let far_end = format!("name eth0 mtu 9000 netns {}", host.id());
            switch.run("ip", &format!("link add port{index} mtu 9000 type veth peer {far_end}"))?;
            switch.run("ip", &format!("link set port{index} master bridge0 up"))?;
            host.run("ip", &format!("address add {}/24 dev eth0", address(index)))?;
            host.run("ip", "link set eth0 up")?;
            if let Some(rate) = rate {
                let shape = format!("tbf rate {rate}bit burst 512kb latency 20ms");
                host.run("tc", &format!("qdisc add dev eth0 root {shape}"))?;
            }
            hosts.push(host);
        }
        Ok(Self { hosts, switch })
    }

    /// The process groups that keep its namespaces alive.
    pub fn holders(&self) -> Vec<u32> {
        self.hosts.iter().chain([&self.switch]).map(Namespace::id).collect()
    }

    /// Writes a program that launchers can use in place of ssh.
    pub fn write_remote_shell(&self, path: &Path) -> Result<()> {
        let mut script = String::from("#!/bin/sh\nhost=$1\nshift\ncase $host in\n");
        for (index, host) in self.hosts.iter().enumerate() {
            // The caller is on one of the hosts, and so already in their user namespace.
            let mut shell = Command::new("nsenter");
            shell.args(["--target", &host.id().to_string(), "--net", "--uts", "sh", "-c"]);
            let shell = process::shell_line(&shell);
            script += &format!("{} | host{index}) exec {shell} \"$*\" ;;\n", address(index));
        }
        fs::write(path, script + "esac\necho \"no such host: $host\" >&2\nexit 255\n")?;
        Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
    }
}

/// Bits per second, from `1gbit`, `100 Mbit/s` or `2.5Gbps`.
pub fn parse_rate(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_lowercase();
    // A capital B means bytes.
    let number = ["bit/s", "bits/s", "bits", "bit", "bps", "b/s"]
        .iter()
        .find_map(|unit| lower.strip_suffix(unit))
        .filter(|_| !text.contains("Bps") && !text.contains("B/s"));
    let rate = number.and_then(|number| parse_size::parse_size(number.trim()).ok());
    rate.filter(|&rate| rate >= 1_000_000)
        .ok_or_else(|| "give bits per second, from 1mbit up, such as 1gbit or 100 Mbit/s".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_are_apart_and_shaped_and_leave_no_process() {
        let env = ibcomm_probe::Environment::current();
        if let Err(why) = Namespace::available(&env) {
            return ibcomm_testing::skip("network", why);
        }
        let (bridge, folder) = (Bridge::new(2, Some(100_000_000)).unwrap(), tempfile::tempdir());
        let rsh = folder.as_ref().unwrap().path().join("rsh");
        bridge.write_remote_shell(&rsh).unwrap();
        let on_second = |line: &str| {
            let mut first = bridge.hosts[0].command("sh");
            first.arg(&rsh).args([&address(1), "PATH=$PATH:/usr/sbin;", line]);
            first
        };
        let facts = process::read(&mut on_second("hostname; tc qdisc show dev eth0")).unwrap();
        assert!(facts.starts_with("host1\n") && facts.contains("rate 100Mbit"), "{facts}");

        let (_job, output) =
            process::Job::spawn(on_second("setsid -f sh -c 'echo up; exec sleep 1000'")).unwrap();
        let mut lines = process::lines(output);
        assert_eq!(lines.next().unwrap(), "up");
        drop(bridge);
        // The pipe ends only once the daemon has.
        assert_eq!(lines.next(), None);
    }

    #[test]
    fn rates_are_in_bits() {
        assert_eq!(parse_rate("1gbit"), Ok(1_000_000_000));
        assert_eq!(parse_rate(" 100 Mbit/s"), Ok(100_000_000));
        assert_eq!(parse_rate("2.5Gbps"), Ok(2_500_000_000));
        for refused in ["", "fast", "0gbit", "1000000000", "100MB/s", "1gbit burst 1"] {
            assert!(parse_rate(refused).is_err(), "{refused}");
        }
    }
}

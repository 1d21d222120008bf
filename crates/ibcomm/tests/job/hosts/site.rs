//! Hosts made of namespaces, on a network of their own. They end with the test.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use ibcomm_testing::skip;

use crate::harness::{Job, is_rank};

/// Shell functions for a host's script.
const TOOLS: &str = r#"
PATH=$PATH:/usr/sbin:/sbin
await_link() { for _ in $(seq 600); do ip link show $1 | grep -q 'state UP' && return; sleep 0.05; done; false; }
# An interface that leads nowhere.
dead_end() { ip link add name $1 type veth peer name $1x; ip addr add $2 dev $1; ip link set dev $1x up; ip link set dev $1 up; await_link $1; }
# Gives a file other contents, for this host alone.
replace() { [ -e $1 ] || return 0; file=$(mktemp); echo "$2" > $file; mount --bind $file $1; rm $file; }
ip link set dev lo up
"#;

/// Namespaces, held by a shell that waits for its input to end.
struct Holder(Child);

impl Holder {
    fn new(inside: Option<&Holder>, script: &str) -> Result<Self, String> {
        let mut words = inside.map_or(Vec::new(), Holder::enter);
        words.extend(["unshare", "--net", "--mount"].map(String::from));
        if inside.is_none() && !is_root() {
            words.push("--map-root-user".into());
        }
        let script = format!("exec 2>&1\n{TOOLS}\n{script}\necho ready; read _");
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).args(["sh", "-ec", &script]);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut holder = Self(child.map_err(|why| format!("{}: {why}", words[0]))?);
        match BufReader::new(holder.0.stdout.take().unwrap()).lines().next() {
            Some(Ok(line)) if line == "ready" => Ok(holder),
            Some(Ok(line)) => Err(line),
            _ => Err("unshare was refused".into()),
        }
    }

    fn enter(&self) -> Vec<String> {
        let user = if is_root() { "" } else { "--user --preserve-credentials" };
        let words = format!("nsenter --target {} --net --mount {user}", self.0.id());
        words.split_whitespace().map(String::from).collect()
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The hosts, and last their switch. In a rank, which is inside already, it is empty.
pub struct Site(Vec<Holder>);

impl Site {
    /// Each host has an `eth0` with no address, and runs `script` with its number, from 1, in `$n`.
    pub fn new(hosts: usize, script: &str) -> Option<Self> {
        if is_rank() {
            return Some(Self(Vec::new()));
        }
        let trial = "nsenter --version > /dev/null; ip link add name br0 up type bridge; ip link add name near type veth peer name far";
        let switch = Holder::new(None, trial)
            .map_err(|why| skip("network", format_args!("can't make network namespaces: {why}")))
            .ok()?;
        let host = |n| {
            let switch_id = switch.0.id();
            let plug = format!(
                "n={n}; ip link add name eth0 up type veth peer name port$n netns {switch_id}
                nsenter --target {switch_id} --net ip link set dev port$n master br0 up
                await_link eth0"
            );
            Holder::new(Some(&switch), &format!("{plug}\n{script}")).unwrap()
        };
        let mut holders: Vec<_> = (1..=hosts).map(host).collect();
        holders.push(switch);
        Some(Self(holders))
    }

    /// The command that enters a host, from 0.
    pub fn enter(&self, host: usize) -> Vec<String> {
        self.0.get(host).map_or(Vec::new(), Holder::enter)
    }

    /// A job whose ranks are on these hosts.
    pub fn job(&self, hosts: &[usize]) -> Job {
        Job::of(hosts.len()).wrapped(|rank| self.enter(hosts[rank]))
    }
}

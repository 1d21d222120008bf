//! Faults of one host's link to the bridge.

use std::process::Stdio;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use ibcomm_probe::Environment;

use crate::cluster::bridge::Bridge;
use crate::machine;

/// The host keeps its carrier, so packets vanish with no sign.
pub fn cut(bridge: &Bridge, host: usize) -> Result<()> {
    bridge.switch.run("ip", &format!("link set port{host} nomaster"))
}

pub fn heal(bridge: &Bridge, host: usize) -> Result<()> {
    bridge.switch.run("ip", &format!("link set port{host} master bridge0"))
}

/// Drops packets for under a second: at random where the kernel has netem, and else by a queue
/// that overflows or by brief outages.
pub fn lose_packets(bridge: &Bridge, host: usize, dice: &mut Rng) -> Result<()> {
    let pause = |dice: &mut Rng, most| thread::sleep(Duration::from_millis(dice.u64(5..most)));
    let add = format!("qdisc add dev port{host} root");
    let tc = machine::system_program(&Environment::current(), "tc").unwrap_or("tc".into());
    let mut netem = bridge.switch.command(tc);
    netem.args(format!("{add} netem loss 10%").split(' ')).stderr(Stdio::null());
    if !netem.status()?.success() {
        if dice.bool() {
            return (0..4).try_for_each(|_| {
                cut(bridge, host)?;
                pause(dice, 100);
                heal(bridge, host).map(|()| pause(dice, 100))
            });
        }
        bridge.switch.run("tc", &format!("{add} tbf rate 20mbit burst 10kb limit 10kb"))?;
    }
    pause(dice, 900);
    bridge.switch.run("tc", &format!("qdisc delete dev port{host} root"))
}

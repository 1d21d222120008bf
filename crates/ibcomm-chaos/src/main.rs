//! One rank of `cargo xtask chaos` or `cargo xtask soak`. It is test code, and is not published.

mod acts;
mod chaos;
mod driver;
mod memory;
mod model;
mod protocol;
mod script;
mod soak;
mod strangers;
mod usage;
mod worker;

use anyhow::{Context, Result};

use protocol::Orders;

fn main() -> Result<()> {
    let orders = std::env::args().nth(1).context("this is for `cargo xtask chaos` and `soak`")?;
    match serde_json::from_str(&orders).context("the orders are not from this version of xtask")? {
        Orders::Chaos(role) => chaos::run(&role),
        Orders::Soak { seed, calls } => soak::run(seed, calls),
    }
}

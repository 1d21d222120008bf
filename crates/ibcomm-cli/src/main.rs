//! The `ibcomm` program.

fn main() {}

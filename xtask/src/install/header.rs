//! Keeps the committed `ibcomm.h` equal to what cbindgen makes of the source.

use std::{env, fs};

use super::layout::sources;

fn generate() -> String {
    let mut config = cbindgen::Config::from_file(sources().join("cbindgen.toml")).unwrap();
    let version = [
        ("MAJOR", env!("CARGO_PKG_VERSION_MAJOR")),
        ("MINOR", env!("CARGO_PKG_VERSION_MINOR")),
        ("PATCH", env!("CARGO_PKG_VERSION_PATCH")),
    ];
    let macros = version.map(|(part, number)| format!("\n#define IBCOMM_VERSION_{part} {number}"));
    config.after_includes = Some(macros.concat());
    let builder = cbindgen::Builder::new().with_config(config);
    let mut header = Vec::new();
    builder.with_src(sources().join("src/lib.rs")).generate().unwrap().write(&mut header);
    String::from_utf8(header).unwrap()
}

#[test]
fn the_header_is_current() {
    let (file, header) = (sources().join("include/ibcomm.h"), generate());
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&file, &header).unwrap();
    }
    assert!(
        fs::read_to_string(&file).unwrap() == header,
        "ibcomm.h is stale: run `UPDATE_HEADER=1 cargo test -p xtask header`"
    );
}

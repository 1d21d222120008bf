//! Keyword arguments as builder calls. Values arrive as text, and are read as the variables are.

use std::fmt::Display;
use std::str::FromStr;

use ibcomm::internal::{ALL_LINKS, parse_duration, parse_size, parse_switch};
use ibcomm::{Algorithm, Builder, LinkKind};

use crate::error::{Failure, Result};

type Parsed<T> = std::result::Result<T, String>;

pub fn apply(builder: Builder, name: &str, text: &str) -> Result<Builder> {
    set(builder, name, text).map_err(|why| Failure::invalid(format_args!("{name}={text:?}: {why}")))
}

fn set(builder: Builder, name: &str, text: &str) -> Parsed<Builder> {
    let is_auto = text.eq_ignore_ascii_case("auto");
    Ok(match name {
        "transport" => builder.transport(links(text)?),
        "interface" => builder.interface(text),
        "hca" => builder.hca(text),
        "gid_index" => builder.gid_index(plain(text)?),
        "traffic_class" => builder.traffic_class(plain(text)?),
        "service_level" => builder.service_level(plain(text)?),
        "algorithm" if is_auto => builder.algorithm(None),
        "algorithm" => builder.algorithm(plain::<Algorithm>(text)?),
        "chunk_size" => builder.chunk_size(parse_size(text)?),
        "reproducible" => builder.reproducible(parse_switch(text)?),
        "pool_pre_alloc" => builder.pool_pre_alloc(parse_size(text)?),
        "pool_limit" => builder.pool_limit(parse_size(text)?),
        "gpu_work_memory" => builder.gpu_work_memory(parse_size(text)?),
        "gpu_streams" => builder.gpu_streams(plain(text)?),
        "gpu_ipc" => builder.gpu_ipc(parse_switch(text)?),
        "timeout" => builder.timeout(parse_duration(text)?),
        "liveness" => builder.liveness(parse_duration(text)?),
        "trace_file" => builder.trace_file(text),
        _ => return Err("there is no such setting".to_owned()),
    })
}

fn plain<T: FromStr<Err: Display>>(text: &str) -> Parsed<T> {
    text.parse().map_err(|why: T::Err| why.to_string())
}

fn links(text: &str) -> Parsed<Vec<LinkKind>> {
    let link = |name: &str| {
        let known = ALL_LINKS.into_iter().find(|link| link.to_string().eq_ignore_ascii_case(name));
        known.ok_or_else(|| format!("unknown link {name:?}; expected shm, verbs or tcp"))
    };
    text.split([',', ' ']).filter(|name| !name.is_empty()).map(link).collect()
}

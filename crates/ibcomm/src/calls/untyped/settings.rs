//! The builder's methods by name, with values as text.

use std::fmt::Display;
use std::str::FromStr;

use crate::settings::{ALL_LINKS, parse_duration, parse_size, parse_switch};
use crate::{Algorithm, Builder, Error, LinkKind, Result};

/// Calls the builder's method `name`. `text` is read as that setting's variable would be.
pub fn set(builder: Builder, name: &str, text: &str) -> Result<Builder> {
    apply(builder, &name.to_lowercase(), text.trim())
        .map_err(|why| Error::invalid(format_args!("{name}={text:?}: {why}")))
}

/// Starts the log, and makes a builder with [`set`] for each pair. What either refuses fails the
/// start, on every rank.
#[cfg(feature = "_log")]
pub fn builder_with<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> Builder {
    let set_one = |builder, (name, text)| set(builder, name, text);
    crate::log::start_log()
        .and_then(|()| settings.into_iter().try_fold(Builder::default(), set_one))
        .unwrap_or_else(|why| refusing(Builder::default(), Some(why)))
}

/// Makes the start fail on every rank, for the first reason that is given.
pub fn refusing(mut builder: Builder, why: Option<Error>) -> Builder {
    builder.refusal = builder.refusal.or(why);
    builder
}

fn apply(builder: Builder, name: &str, text: &str) -> Result<Builder, String> {
    Ok(match name {
        "transport" => builder.transport(links(text)?),
        "interface" => builder.interface(text),
        "hca" => builder.hca(text),
        "gid_index" => builder.gid_index(plain(text)?),
        "traffic_class" => builder.traffic_class(plain(text)?),
        "service_level" => builder.service_level(plain(text)?),
        "algorithm" if text.eq_ignore_ascii_case("auto") => builder.algorithm(None),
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
        _ => return Err("there is no such setting; names are like timeout or chunk_size".into()),
    })
}

fn plain<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|why: T::Err| why.to_string())
}

fn links(text: &str) -> Result<Vec<LinkKind>, String> {
    let link = |name: &str| {
        let known = ALL_LINKS.into_iter().find(|link| link.to_string().eq_ignore_ascii_case(name));
        known.ok_or_else(|| format!("unknown link {name:?}; expected shm, verbs or tcp"))
    };
    text.split([',', ' ']).filter(|name| !name.is_empty()).map(link).collect()
}

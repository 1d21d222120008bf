//! The builder's methods by name, with values as text.

use crate::settings::{
    parse_algorithm, parse_duration, parse_links, parse_plain, parse_size, parse_switch,
};
use crate::{Builder, Error, Result};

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
        "transport" => builder.links(parse_links(text)?),
        "interface" => builder.interface(text),
        "hca" => builder.hca(text),
        "gid_index" => builder.gid_index(parse_plain(text)?),
        "traffic_class" => builder.traffic_class(parse_plain(text)?),
        "service_level" => builder.service_level(parse_plain(text)?),
        "algorithm" => builder.algorithm(parse_algorithm(text)?),
        "chunk_size" => builder.chunk_size(parse_size(text)?),
        "reproducible" => builder.reproducible(parse_switch(text)?),
        "pool_pre_alloc" => builder.pool_pre_alloc(parse_size(text)?),
        "pool_limit" => builder.pool_limit(parse_size(text)?),
        "gpu_work_memory" => builder.gpu_work_memory(parse_size(text)?),
        "gpu_streams" => builder.gpu_streams(parse_plain(text)?),
        "gpu_ipc" => builder.gpu_ipc(parse_switch(text)?),
        "timeout" => builder.timeout(parse_duration(text)?),
        "liveness" => builder.liveness(parse_duration(text)?),
        "trace_file" => builder.trace_file(text),
        _ => return Err("there is no such setting; names are like timeout or chunk_size".into()),
    })
}

//! Settings, and how they are read from the environment.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use ibcomm_bootstrap::BootstrapError;
use ibcomm_bootstrap::internal::NameFilter;
use ibcomm_collectives::Algorithm;
use ibcomm_staging::internal::StageOptions;
use ibcomm_transport::LinkKind;

use crate::engine::PlanOptions;
use crate::trace::Sink;
use crate::{Error, Result};

/// Every kind of link, best first.
pub const ALL_LINKS: [LinkKind; 3] = [LinkKind::Shm, LinkKind::Verbs, LinkKind::Tcp];
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const DEFAULT_LIVENESS: Duration = Duration::from_secs(60);
const DEFAULT_WORK_BYTES: usize = 128 << 20;
const LEAST_WORK_BYTES: usize = 1 << 20;
const DEFAULT_STREAMS: usize = 3;
const MOST_STREAMS: usize = 32;
/// Longer limits are as good as none, and would overflow a clock.
const LONGEST_LIMIT: Duration = Duration::from_secs(1 << 30);

/// What the builder was told. It wins over the environment.
#[derive(Clone, Debug, Default)]
pub(crate) struct Overrides {
    pub(crate) transport: Option<Option<Vec<LinkKind>>>,
    pub(crate) interface: Option<String>,
    pub(crate) hca: Option<String>,
    pub(crate) gid_index: Option<u8>,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) service_level: Option<u8>,
    pub(crate) algorithm: Option<Option<Algorithm>>,
    pub(crate) chunk_size: Option<usize>,
    pub(crate) reproducible: Option<bool>,
    pub(crate) pool_pre_alloc: Option<usize>,
    pub(crate) pool_limit: Option<usize>,
    pub(crate) device_work_size: Option<usize>,
    pub(crate) device_streams: Option<usize>,
    pub(crate) device_ipc: Option<bool>,
    pub(crate) timeout: Option<Option<Duration>>,
    pub(crate) liveness: Option<Option<Duration>>,
    pub(crate) trace_file: Option<PathBuf>,
}

/// For fabrics that need them.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "verbs"), expect(dead_code, reason = "checked in every build"))]
pub(crate) struct VerbsSettings {
    pub(crate) hca: NameFilter,
    pub(crate) gid_index: Option<u8>,
    pub(crate) traffic_class: u8,
    pub(crate) service_level: u8,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// The links that were asked for by name, if any were.
    pub(crate) transport: Option<Vec<LinkKind>>,
    pub(crate) interface: NameFilter,
    #[cfg_attr(not(feature = "verbs"), expect(dead_code, reason = "checked in every build"))]
    pub(crate) verbs: VerbsSettings,
    pub(crate) plans: PlanOptions,
    pub(crate) pool_pre_alloc: usize,
    pub(crate) pool_limit: Option<usize>,
    pub(crate) stage: StageOptions,
    pub(crate) timeout: Option<Duration>,
    pub(crate) liveness: Option<Duration>,
    pub(crate) trace_file: Option<PathBuf>,
    /// That file, once the builder has opened it.
    pub(crate) trace: Option<Arc<Sink>>,
}

type Parsed<T> = Result<T, String>;
type Lookup<'a> = &'a dyn Fn(&'static str) -> Result<Option<String>, BootstrapError>;

/// One setting, on its way from the builder or a variable.
struct Setting<T> {
    name: &'static str,
    value: Option<T>,
}

impl<T> Setting<T> {
    fn read(
        lookup: Lookup<'_>,
        name: &'static str,
        given: Option<T>,
        parse: fn(&str) -> Parsed<T>,
    ) -> Result<Self> {
        let text = if given.is_some() { None } else { lookup(name)? };
        let parse = |text: String| {
            parse(&text).map_err(|why| Error::invalid(format_args!("{name}={text:?}: {why}")))
        };
        Ok(Self { name, value: text.map(parse).transpose()?.or(given) })
    }

    fn require(self, holds: impl FnOnce(&T) -> bool, rule: impl Display) -> Result<Option<T>> {
        match self.value.as_ref().is_none_or(holds) {
            true => Ok(self.value),
            false => Err(Error::invalid(format_args!("{} {rule}", self.name))),
        }
    }
}

impl Settings {
    pub(crate) fn resolve(given: Overrides, lookup: Lookup<'_>) -> Result<Self> {
        let size = |name, given| Setting::read(lookup, name, given, parse_size);
        let byte = |name, given| Setting::<u8>::read(lookup, name, given, parse_plain);
        let switch = |name, given| Setting::read(lookup, name, given, parse_switch);
        let filter = |name, given: Option<String>| {
            let lookup = |name| given.clone().map_or_else(|| lookup(name), |text| Ok(Some(text)));
            Setting::read(&lookup, name, None, parse_plain).map(|s| s.value.unwrap_or_default())
        };
        let limit = |name, given, default| -> Result<_> {
            let limit = Setting::read(lookup, name, given, parse_duration)?.require(
                |&limit| limit != Some(Duration::ZERO),
                "must not be zero; `none` means no limit",
            )?;
            Ok(limit.unwrap_or(Some(default)).filter(|&limit| limit < LONGEST_LIMIT))
        };
        let transport = Setting::read(lookup, "IBCOMM_TRANSPORT", given.transport, parse_links)?
            .require(
                |links| links.as_ref().is_none_or(|links| !links.is_empty()),
                "names no link",
            )?;
        let work_bytes = size("IBCOMM_WORK_GPU_MEMORY_SIZE", given.device_work_size)?
            .require(|&bytes| bytes >= LEAST_WORK_BYTES, "must be at least 1 MiB")?;
        let streams =
            Setting::read(lookup, "IBCOMM_NUM_CUDA_STREAM", given.device_streams, parse_plain)?
                .require(
                    |streams| (1..=MOST_STREAMS).contains(streams),
                    format_args!("must be from 1 to {MOST_STREAMS}"),
                )?;
        let forced = Setting::read(lookup, "IBCOMM_ALGORITHM", given.algorithm, parse_algorithm)?;
        let chunk_size = size("IBCOMM_CHUNKSIZE", given.chunk_size)?
            .require(|&bytes| bytes > 0, "must not be zero")?;
        let trace_file = Setting::read(lookup, "IBCOMM_TRACE_FILE", given.trace_file, parse_plain)?
            .require(
                |prefix| !prefix.as_os_str().as_encoded_bytes().ends_with(b"/"),
                "must end with the start of a file name, as in traces/job",
            )?;
        Ok(Self {
            transport: transport.flatten(),
            interface: filter("IBCOMM_INTERFACE", given.interface)?,
            verbs: VerbsSettings {
                hca: filter("IBCOMM_HCA", given.hca)?,
                gid_index: byte("IBCOMM_GID_INDEX", given.gid_index)?.value,
                traffic_class: byte("IBCOMM_TRAFFIC_CLASS", given.traffic_class)?
                    .value
                    .unwrap_or(0),
                service_level: byte("IBCOMM_SERVICE_LEVEL", given.service_level)?
                    .require(|&level| level < 16, "must be from 0 to 15")?
                    .unwrap_or(0),
            },
            plans: PlanOptions {
                forced: forced.value.flatten(),
                chunk_size,
                reproducible: switch("IBCOMM_REPRODUCIBLE", given.reproducible)?
                    .value
                    .unwrap_or(false),
            },
            pool_pre_alloc: size("IBCOMM_MEMORY_POOL_PRE_ALLOC", given.pool_pre_alloc)?
                .value
                .unwrap_or(0),
            pool_limit: size("IBCOMM_MEMORY_POOL_LIMIT", given.pool_limit)?.value,
            stage: StageOptions {
                work_bytes: work_bytes.unwrap_or(DEFAULT_WORK_BYTES),
                streams: streams.unwrap_or(DEFAULT_STREAMS),
                keeps_chunk: chunk_size.is_some(),
                ipc: switch("IBCOMM_GPU_IPC", given.device_ipc)?.value.unwrap_or(true),
            },
            timeout: limit("IBCOMM_TIMEOUT", given.timeout, DEFAULT_TIMEOUT)?,
            liveness: limit("IBCOMM_LIVENESS", given.liveness, DEFAULT_LIVENESS)?,
            trace_file: trace_file.filter(|prefix| !prefix.as_os_str().is_empty()),
            trace: None,
        })
    }

    pub(crate) fn allows(&self, link: LinkKind) -> bool {
        self.transport.as_ref().is_none_or(|links| links.contains(&link))
    }

    /// The settings that all ranks must share, each as `NAME=value`.
    pub(crate) fn shared(&self) -> Vec<String> {
        fn or(value: Option<impl Display>, default: &str) -> String {
            value.map_or(default.to_owned(), |value| value.to_string())
        }
        vec![
            format!("IBCOMM_ALGORITHM={}", or(self.plans.forced, "auto")),
            format!("IBCOMM_CHUNKSIZE={}", or(self.plans.chunk_size, "(unset)")),
            format!("IBCOMM_REPRODUCIBLE={}", u8::from(self.plans.reproducible)),
            format!(
                "IBCOMM_LIVENESS={}",
                or(self.liveness.map(humantime::format_duration), "none")
            ),
        ]
    }
}

/// Reads a size such as `4096`, `4k`, `4 KiB` or `1.5G`. Units are powers of 1024.
pub fn parse_size(text: &str) -> Parsed<usize> {
    let size = parse_size::Config::new().with_binary().parse_size(text.trim());
    size.map(|bytes| bytes as usize)
        .map_err(|why| format!("{why}; expected a size such as 4096, 64k or 1.5 GiB"))
}

/// Reads a limit such as `30`, `30s`, `10m` or `none`. A bare number is in seconds.
pub fn parse_duration(text: &str) -> Parsed<Option<Duration>> {
    let mut text = text.trim().to_lowercase();
    if text == "none" {
        return Ok(None);
    }
    if text.parse::<f64>().is_ok() {
        text.push('s');
    }
    let limit = humantime::parse_duration(&text);
    limit.map(Some).map_err(|why| format!("{why}; expected a time such as 30, 30s, 10m or none"))
}

pub(crate) fn parse_plain<T: FromStr<Err: Display>>(text: &str) -> Parsed<T> {
    text.parse().map_err(|why: T::Err| why.to_string())
}

/// Reads `1`, `on`, `true`, `yes` or their opposites.
pub fn parse_switch(text: &str) -> Parsed<bool> {
    match text.to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("expected 1 or 0".to_owned()),
    }
}

pub(crate) fn parse_algorithm(text: &str) -> Parsed<Option<Algorithm>> {
    if text.eq_ignore_ascii_case("auto") { Ok(None) } else { parse_plain(text).map(Some) }
}

pub(crate) fn parse_links(text: &str) -> Parsed<Option<Vec<LinkKind>>> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let link = |name: &str| {
        let known = ALL_LINKS.into_iter().find(|link| link.to_string().eq_ignore_ascii_case(name));
        known.ok_or_else(|| format!("unknown link {name:?}; expected shm, verbs or tcp"))
    };
    text.split([',', ' '])
        .filter(|name| !name.is_empty())
        .map(link)
        .collect::<Parsed<_>>()
        .map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str, given: Overrides) -> Result<Settings> {
        Settings::resolve(given, &|asked| Ok((asked == name).then(|| value.to_owned())))
    }

    fn read(name: &str, value: &str) -> Settings {
        with(name, value, Overrides::default()).unwrap()
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        for text in ["4096", "4k", "4K", "4KB", "4 KiB", "4kib"] {
            assert_eq!(read("IBCOMM_CHUNKSIZE", text).plans.chunk_size, Some(4096), "{text}");
        }
        assert_eq!(read("IBCOMM_MEMORY_POOL_PRE_ALLOC", "1.5G").pool_pre_alloc, 3 << 29);
        for (text, millis) in
            [("30", 30_000), ("30S", 30_000), ("10m", 600_000), ("0.5", 500), ("2 min", 120_000)]
        {
            assert_eq!(
                read("IBCOMM_TIMEOUT", text).timeout,
                Some(Duration::from_millis(millis)),
                "{text}"
            );
        }
        assert_eq!(read("IBCOMM_TIMEOUT", "None").timeout, None);
        assert_eq!(read("IBCOMM_LIVENESS", "1000years").liveness, None);
        assert_eq!(read("IBCOMM_ALGORITHM", "Ring").plans.forced, Some(Algorithm::Ring));
        assert_eq!(read("IBCOMM_ALGORITHM", "AUTO").plans.forced, None);
        assert_eq!(
            read("IBCOMM_TRANSPORT", "SHM, tcp,").transport,
            Some(vec![LinkKind::Shm, LinkKind::Tcp])
        );
        assert!(read("IBCOMM_REPRODUCIBLE", "Yes").plans.reproducible);
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        for (name, value) in [
            ("IBCOMM_CHUNKSIZE", "0"),
            ("IBCOMM_CHUNKSIZE", "-4"),
            ("IBCOMM_CHUNKSIZE", "99999999999T"),
            ("IBCOMM_TIMEOUT", "soon"),
            ("IBCOMM_TIMEOUT", "-1"),
            ("IBCOMM_LIVENESS", "0"),
            ("IBCOMM_TRANSPORT", "shm,udp"),
            ("IBCOMM_TRANSPORT", ","),
            ("IBCOMM_ALGORITHM", "fast"),
            ("IBCOMM_GID_INDEX", "300"),
            ("IBCOMM_SERVICE_LEVEL", "16"),
            ("IBCOMM_NUM_CUDA_STREAM", "0"),
            ("IBCOMM_WORK_GPU_MEMORY_SIZE", "4k"),
            ("IBCOMM_GPU_IPC", "maybe"),
            ("IBCOMM_TRACE_FILE", "traces/"),
        ] {
            let error = with(name, value, Overrides::default()).unwrap_err();
            assert!(error.to_string().starts_with(name) && error.code() == 1, "{error}");
        }
    }

    #[test]
    fn the_builder_wins_and_is_held_to_the_same_rules() {
        let chunk = |bytes| Overrides { chunk_size: Some(bytes), ..Overrides::default() };
        assert_eq!(with("IBCOMM_CHUNKSIZE", "junk", chunk(64)).unwrap().plans.chunk_size, Some(64));
        assert!(with("IBCOMM_CHUNKSIZE", "64", chunk(0)).is_err());
    }
}

//! `cargo xtask probe`.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use ibcomm_probe::{Environment, Error};
use serde_json::{Map, Value, json};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object, keyed by SDK
    #[arg(long)]
    json: bool,
}

/// One SDK's facts, in the order shown, or why it was not found.
type Finding = Result<Vec<(&'static str, Value)>, Error>;

pub fn run(args: &Args) -> Result<ExitCode> {
    let findings = findings(&Environment::current());
    if args.json {
        println!("{:#}", as_json(&findings));
    } else {
        findings.iter().for_each(|(name, finding)| print(name, finding));
    }
    let errors = findings.iter().filter_map(|(_, finding)| finding.as_ref().err());
    let mut code = ExitCode::SUCCESS;
    for error in errors.filter(|error| error.bad_override.is_some()) {
        eprintln!("error: {}", error.summary());
        code = ExitCode::FAILURE;
    }
    Ok(code)
}

fn findings(env: &Environment) -> [(&'static str, Finding); 6] {
    let ofed = ibcomm_probe::ofed(env).map(|ofed| {
        vec![
            ("version", json!(ofed.version())),
            ("include", path(ofed.include())),
            ("library", path(ofed.library())),
            ("devices", json!(ofed.devices())),
            ("missing_tools", json!(ofed.missing_tools())),
        ]
    });
    let winverbs = ibcomm_probe::winverbs(env).map(|winverbs| {
        vec![
            ("include", path(winverbs.include())),
            ("library", path(winverbs.library())),
            ("note", json!("detected but not used: ibcomm has no Windows link")),
        ]
    });
    let cuda = ibcomm_probe::cuda(env).map(|cuda| {
        vec![
            ("version", json!(cuda.version().to_string())),
            ("include", path(cuda.include())),
            ("library", path(cuda.library())),
            ("nvcc", path(cuda.nvcc())),
            ("host_compiler", path(cuda.host_compiler())),
            ("driver", path(cuda.driver())),
        ]
    });
    let nvtx = ibcomm_probe::nvtx(env).map(|nvtx| {
        vec![
            ("version", json!(nvtx.version().map(|version| version.to_string()))),
            ("include", path(nvtx.include())),
            ("library", path(nvtx.library())),
        ]
    });
    let opencl = ibcomm_probe::opencl(env).map(|opencl| {
        vec![
            ("include", path(opencl.include())),
            ("library", path(opencl.library())),
            ("platforms", opencl.platforms().iter().map(|file| path(file.as_path())).collect()),
        ]
    });
    let mpi = ibcomm_probe::mpi(env).map(|mpi| {
        vec![
            ("vendor", json!(mpi.vendor())),
            ("version", json!(mpi.version())),
            ("include", path(mpi.include())),
            ("library", path(mpi.library())),
            ("wrapper", path(mpi.wrapper())),
            ("launcher", path(mpi.launcher())),
        ]
    });
    [
        ("ofed", ofed),
        ("winverbs", winverbs),
        ("cuda", cuda),
        ("nvtx", nvtx),
        ("opencl", opencl),
        ("mpi", mpi),
    ]
}

fn path<'a>(path: impl Into<Option<&'a Path>>) -> Value {
    json!(path.into().map(Path::to_string_lossy))
}

fn as_json(findings: &[(&str, Finding)]) -> Value {
    let entry = |finding: &Finding| {
        let mut entry =
            json!({"found": finding.is_ok(), "version": null, "include": null, "library": null});
        match finding {
            Ok(facts) => facts.iter().for_each(|(key, value)| entry[key] = value.clone()),
            Err(error) => {
                let tried =
                    error.tried.iter().map(|a| json!({"place": a.place, "problem": a.problem}));
                entry["error"] = json!(error.summary());
                entry["bad_override"] = json!(error.bad_override);
                entry["tried"] = tried.collect();
                entry["advice"] = json!(error.advice);
            }
        }
        entry
    };
    let entries = findings.iter().map(|(name, finding)| (name.to_string(), entry(finding)));
    Value::Object(entries.collect::<Map<_, _>>())
}

fn print(name: &str, finding: &Finding) {
    match finding {
        Ok(facts) => {
            println!("{name}: found");
            for (key, value) in facts {
                println!("  {:15}{}", key.replace('_', " "), text(value));
            }
        }
        Err(error) => println!("{name}: {error}"),
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) if !items.is_empty() => {
            items.iter().map(text).collect::<Vec<_>>().join(", ")
        }
        _ => "none".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_has_the_same_keys_whether_found_or_not() {
        let root = tempfile::tempdir().unwrap();
        let include = root.path().join("usr/include");
        std::fs::create_dir_all(include.join("nvtx3")).unwrap();
        std::fs::write(include.join("nvtx3/nvToolsExt.h"), "#define NVTX_VERSION 3").unwrap();

        let report = as_json(&findings(&Environment::rooted(root.path())));
        for name in ["ofed", "winverbs", "cuda", "opencl", "mpi"] {
            assert_eq!(report[name]["found"], false);
            assert_eq!(report[name].get("include"), Some(&Value::Null));
            assert_eq!(report[name].get("library"), Some(&Value::Null));
            assert!(report[name]["tried"][0]["place"].is_string());
        }
        let nvtx = json!({"found": true, "version": "3", "include": include, "library": null});
        assert_eq!(report["nvtx"], nvtx);
    }
}

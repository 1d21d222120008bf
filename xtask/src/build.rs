//! `cargo xtask build`.

use anyhow::{Result, bail};
use ibcomm_probe::Environment;
use ibcomm_probe::internal::nvcc;

use crate::cuda_options::CudaOptions;
use crate::machine::{Feature, Machine};
use crate::{folders, process, table};

#[derive(clap::Args)]
pub struct Args {
    /// Build these features even if they can't run here, and fail if they can't compile
    #[arg(long, value_name = "FEATURES", value_delimiter = ',', ignore_case = true)]
    with: Vec<Feature>,
    /// Leave these features out
    #[arg(long, value_name = "FEATURES", value_delimiter = ',', ignore_case = true)]
    without: Vec<Feature>,
    /// Print the commands, and run none
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    cuda: CudaOptions,
}

pub fn run(args: &Args) -> Result<()> {
    let variables = args.cuda.variables();
    let env =
        variables.iter().fold(Environment::current(), |env, (name, value)| env.with(name, value));
    let machine = Machine::probe(env);
    let cuda_options = nvcc::Options::from_env(&machine.env)?;

    // Whoever says how to compile the kernels wants them compiled.
    let mut with = args.with.clone();
    with.extend((!variables.is_empty()).then_some(Feature::Cuda));
    let (mut features, mut rows) = (Vec::new(), Vec::new());
    for feature in Feature::ALL {
        let verdict = match reason_to_leave_out(&machine, feature, &with, &args.without)? {
            Some(reason) => format!("left out: {reason}"),
            None => {
                features.push(feature);
                let caveat = machine.runs(feature).err();
                caveat.map_or("on".to_owned(), |c| format!("on, but not for here: {}", c.summary()))
            }
        };
        rows.push([feature.to_string(), verdict]);
    }
    table::print(&rows);

    let mut cargo = process::cargo(&["build", "--release", "--bins", "--examples"]);
    machine.select(&mut cargo, &["ibcomm-cli", "ibcomm-examples"], &features)?;
    if let (true, Ok(cuda)) = (features.contains(&Feature::Cuda), &machine.cuda) {
        let nvcc = nvcc::command(cuda, &cuda_options, &folders::workspace())?;
        println!("The kernels are compiled by: {}", process::shell_line(&nvcc));
        cargo.envs(variables);
        if cuda_options.host_backtrace {
            // The host code is Rust's, so nvcc's flag alone would not reach it.
            cargo.env("CARGO_PROFILE_RELEASE_DEBUG", "line-tables-only");
        }
    }
    if args.dry_run {
        println!("$ {}", process::shell_line(&cargo));
        return Ok(());
    }
    process::run(&mut cargo)
}

fn reason_to_leave_out(
    machine: &Machine,
    feature: Feature,
    with: &[Feature],
    without: &[Feature],
) -> Result<Option<String>> {
    match (with.contains(&feature), without.contains(&feature)) {
        (true, true) => bail!("{feature} is both asked for and named in --without"),
        (false, true) => Ok(Some(format!("--without {feature}"))),
        (true, false) => match machine.compiles(feature) {
            Ok(()) => Ok(None),
            Err(obstacle) => bail!("can't build with {feature}: {obstacle}"),
        },
        (false, false) => match machine.runs(feature) {
            Ok(()) => Ok(None),
            Err(obstacle) if obstacle.is_bad_override() => {
                bail!("{obstacle}\n  Or build with `--without {feature}`.")
            }
            Err(obstacle) if machine.compiles(feature).is_ok() => {
                Ok(Some(format!("{} (`--with {feature}` builds it anyway)", obstacle.summary())))
            }
            Err(obstacle) => Ok(Some(obstacle.summary())),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Feature::{Cuda, Opencl, Verbs};

    #[test]
    fn features_follow_the_machine_unless_the_user_decides() {
        let root = tempfile::tempdir().unwrap();
        let bare = Machine::probe(Environment::rooted(root.path()).with("CUDA_HOME", root.path()));
        let check = |feature, with: &[_], without: &[_]| {
            reason_to_leave_out(&bare, feature, with, without).map_err(|error| error.to_string())
        };
        assert_eq!(check(Verbs, &[], &[]), Ok(Some("found no OFED or rdma-core".into())));
        assert!(check(Verbs, &[Verbs], &[]).unwrap_err().contains("libibverbs-dev"));
        assert!(check(Opencl, &[], &[]).unwrap().unwrap().contains("--with opencl"));
        assert_eq!(check(Opencl, &[Opencl], &[]), Ok(None));
        assert!(check(Opencl, &[Opencl], &[Opencl]).is_err());
        assert!(check(Cuda, &[], &[]).unwrap_err().contains("CUDA_HOME is set"));
        assert_eq!(check(Cuda, &[], &[Cuda]), Ok(Some("--without cuda".into())));
    }
}

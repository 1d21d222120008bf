//! `--with` and `--without`: which features a build gets.

use anyhow::{Result, bail};

use crate::machine::{Feature, Machine};
use crate::table;

#[derive(Clone, Default, clap::Args)]
pub struct FeatureFlags {
    /// Build these features even if they can't run here, and fail if they can't compile
    #[arg(long, value_name = "FEATURES", value_delimiter = ',', ignore_case = true)]
    pub with: Vec<Feature>,
    /// Leave these features out
    #[arg(long, value_name = "FEATURES", value_delimiter = ',', ignore_case = true)]
    pub without: Vec<Feature>,
}

/// Where a build is to run, which decides about the features that no flag names.
#[derive(Clone, Copy)]
pub enum Destination {
    /// They must be able to run.
    Here,
    /// They need only compile.
    Elsewhere,
}

impl FeatureFlags {
    /// The features to build. Prints them, and why the others are left out.
    pub fn choose(&self, machine: &Machine, destination: Destination) -> Result<Vec<Feature>> {
        let (mut features, mut rows) = (Vec::new(), Vec::new());
        for feature in Feature::ALL {
            let reason = self.reason_to_leave_out(machine, feature, destination)?;
            features.extend(reason.is_none().then_some(feature));
            let verdict = match (reason, machine.runs(feature)) {
                (Some(reason), _) => format!("left out: {reason}"),
                (None, Ok(())) => "on".to_owned(),
                (None, Err(caveat)) => format!("on, but not for here: {}", caveat.summary()),
            };
            rows.push([feature.to_string(), verdict]);
        }
        table::print(&rows);
        Ok(features)
    }

    fn reason_to_leave_out(
        &self,
        machine: &Machine,
        feature: Feature,
        destination: Destination,
    ) -> Result<Option<String>> {
        let compiles = machine.compiles(feature);
        match (self.with.contains(&feature), self.without.contains(&feature)) {
            (true, true) => bail!("{feature} is both asked for and named in --without"),
            (false, true) => return Ok(Some(format!("--without {feature}"))),
            (true, false) => match compiles {
                Ok(()) => return Ok(None),
                Err(obstacle) => bail!("can't build with {feature}: {obstacle}"),
            },
            (false, false) => {}
        }
        let usable = match destination {
            Destination::Here => machine.runs(feature),
            Destination::Elsewhere => compiles.clone(),
        };
        match usable {
            Ok(()) => Ok(None),
            Err(obstacle) if obstacle.is_bad_override() => {
                bail!("{obstacle}\n  Or build with `--without {feature}`.")
            }
            Err(obstacle) if compiles.is_ok() => {
                Ok(Some(format!("{} (`--with {feature}` builds it anyway)", obstacle.summary())))
            }
            Err(obstacle) => Ok(Some(obstacle.summary())),
        }
    }
}

#[cfg(test)]
mod tests {
    use ibcomm_probe::Environment;

    use super::*;
    use Feature::{Cuda, Opencl, Verbs};

    #[test]
    fn features_follow_the_machine_unless_the_user_decides() {
        let root = tempfile::tempdir().unwrap();
        let bare = Machine::probe(Environment::rooted(root.path()).with("CUDA_HOME", root.path()));
        let check = |feature, with: &[_], without: &[_]| {
            let flags = FeatureFlags { with: with.to_vec(), without: without.to_vec() };
            flags.reason_to_leave_out(&bare, feature, Destination::Here).map_err(|e| e.to_string())
        };
        assert_eq!(check(Verbs, &[], &[]), Ok(Some("found no OFED or rdma-core".into())));
        assert!(check(Verbs, &[Verbs], &[]).unwrap_err().contains("libibverbs-dev"));
        assert!(check(Opencl, &[], &[]).unwrap().unwrap().contains("--with opencl"));
        assert_eq!(check(Opencl, &[Opencl], &[]), Ok(None));
        assert!(check(Opencl, &[Opencl], &[Opencl]).is_err());
        assert!(check(Cuda, &[], &[]).unwrap_err().contains("CUDA_HOME is set"));
        assert_eq!(check(Cuda, &[], &[Cuda]), Ok(Some("--without cuda".into())));

        let elsewhere =
            FeatureFlags::default().reason_to_leave_out(&bare, Opencl, Destination::Elsewhere);
        assert_eq!(elsewhere.unwrap(), None);
    }
}

use ibcomm_probe::internal::nvcc::{self, OptionError, Options};
use ibcomm_probe::{Environment, Version};

const CUDA_13: Version = Version::new(13, 0);

fn flags(toolkit: Version, settings: &[(&str, &str)]) -> Result<Vec<String>, OptionError> {
    let set = |env: Environment, (name, value): &(&str, &str)| {
        env.with(&format!("IBCOMM_CUDA_{name}"), value)
    };
    nvcc::flags(&Options::from_env(&settings.iter().fold(Environment::rooted("/"), set))?, toolkit)
}

fn code(toolkit: Version, settings: &[(&str, &str)]) -> String {
    let flags = flags(toolkit, settings).unwrap();
    let code = flags.iter().filter_map(|flag| Some(flag.split_once(",code=")?.1));
    code.collect::<Vec<_>>().join(" ")
}

#[test]
fn the_default_keeps_the_cpus_bits() {
    let expected = "-fatbin -Xfatbin=-compress-all -std=c++17 --threads=0 \
                    -gencode=arch=compute_90,code=sm_90 \
                    --fmad=false --ftz=false --prec-div=true --generate-line-info";
    assert_eq!(flags(CUDA_13, &[("ARCH", "90-real")]).unwrap().join(" "), expected);
}

#[test]
fn default_architectures_follow_the_toolkit() {
    assert_eq!(code(Version::new(11, 8), &[]), "sm_70 sm_75 sm_80 sm_90 compute_90");
    assert_eq!(code(Version::new(12, 8), &[]), "sm_70 sm_75 sm_80 sm_90 sm_100 sm_120 compute_120");
    assert_eq!(code(CUDA_13, &[]), "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120");
}

#[test]
fn architectures_may_be_spelled_in_any_tools_way() {
    for text in
        ["80;90", "8.0,9.0", " 9.0 8.0+ptx;", "SM_90, sm80, 80", "80-real;90-real;90-virtual"]
    {
        let ptx =
            if text.contains("+ptx") { "sm_80 compute_80 sm_90" } else { "sm_80 sm_90 compute_90" };
        assert_eq!(code(CUDA_13, &[("ARCH", text)]), ptx, "{text}");
    }
    assert_eq!(code(CUDA_13, &[("ARCH", "9.0a")]), "compute_90 sm_90a");
    assert_eq!(code(Version::new(14, 0), &[("ARCH", "13.0")]), "sm_130 compute_130");
    assert_eq!(code(CUDA_13, &[("ARCH", "90"), ("LTO", "1")]), "[sm_90,lto_90] compute_90");
}

#[test]
fn each_option_changes_only_its_own_flags() {
    let exact = "--fmad=false --ftz=false --prec-div=true";
    let cases = [
        ("MAX_REGISTERS", " 64 ", "--maxrregcount=64", ""),
        ("LINE_INFO", "Off", "", "--generate-line-info"),
        ("DEVICE_DEBUG", "1", "--device-debug", "--generate-line-info"),
        ("SOURCE_IN_PTX", "ON", "--source-in-ptx", ""),
        ("VERBOSE_PTXAS", "true", "-Xptxas=-v", ""),
        ("KEEP", "Yes\r\n", "--keep", ""),
        ("KEEP", "", "", ""),
        ("TIME", "y", "--time=nvcc-timings.csv", ""),
        ("HOST_BACKTRACE", "1", "-Xcompiler=-rdynamic", ""),
        ("WARNINGS_AS_ERRORS", "1", "--Werror=all-warnings", ""),
        ("FLAGS", "-DA='b c' -O2", "-DA=b c -O2", ""),
        ("FAST_MATH", "1", "--use_fast_math", exact),
    ];
    let default = flags(CUDA_13, &[]).unwrap();
    let only_in = |a: &[String], b: &[String]| {
        a.iter().filter(|flag| !b.contains(flag)).cloned().collect::<Vec<_>>().join(" ")
    };
    for (name, value, added, removed) in cases {
        let changed = flags(CUDA_13, &[(name, value)]).unwrap();
        assert_eq!(only_in(&changed, &default), added, "{name}");
        assert_eq!(only_in(&default, &changed), removed, "{name}");
    }
}

#[test]
fn a_bad_value_names_its_variable() {
    for &variable in nvcc::VARIABLES {
        let error =
            Options::from_env(&Environment::rooted("/").with(variable, "'what")).unwrap_err();
        assert!(
            error.to_string().starts_with(variable) && error.problem.contains("'what"),
            "{error}"
        );
    }
    let cases: [&[(&str, &str)]; 9] = [
        &[("ARCH", "70")],
        &[("ARCH", "85")],
        &[("ARCH", "9")],
        &[("ARCH", ";")],
        &[("ARCH", "native"), ("LTO", "1")],
        &[("MAX_REGISTERS", "0")],
        &[("MAX_REGISTERS", "256")],
        &[("SOURCE_IN_PTX", "1"), ("LINE_INFO", "0")],
        &[("LTO", "1"), ("DEVICE_DEBUG", "1")],
    ];
    for settings in cases {
        let blamed = flags(CUDA_13, settings).unwrap_err().variable;
        assert_eq!(blamed, format!("IBCOMM_CUDA_{}", settings[0].0));
    }
}

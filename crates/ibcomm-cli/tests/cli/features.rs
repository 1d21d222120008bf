//! What depends on the features of the build.

/// Whether the thing that `ibcomm info` calls `topic` is there. It must be, if it was asked for.
#[cfg(any(feature = "cuda", feature = "opencl", feature = "verbs"))]
fn is_available(topic: &str) -> bool {
    let info = crate::succeeds("info");
    let line = info.lines().find_map(|line| line.strip_prefix(topic)).unwrap().trim();
    let Some(why) = line.strip_prefix("unavailable: ") else { return true };
    ibcomm_testing::skip(topic, why);
    false
}

#[cfg(any(feature = "cuda", feature = "opencl"))]
fn check_device(device: &str, hidden: &[(&str, &str)]) {
    use crate::{Ended, IBCOMM, ibcomm};

    let ended = Ended::with(
        3,
        ibcomm("bench --device").arg(device).envs(hidden.to_vec()).output().unwrap(),
    );
    assert!(ended.stderr.contains("no device: "), "{ended:?}");
    if !is_available(device) {
        return;
    }
    // A device may warn that it falls back to a slower path.
    let run =
        |line: &str| Ended::with(0, ibcomm(line).args(["--device", device]).output().unwrap());
    let table = run("bench -e 1M -f 128 -n 2 -d bf16").stdout;
    assert!(table.contains(&format!("# device: {device}:0 ")), "{table}");
    run("check ring 1M i*np+p i*np*np+np*(np-1)/2 --ranks 3");
    run("check --matrix --quick --only direct/f16,broadcast/ring,sendrecv,split");
    run("check --matrix --quick --only reduce_scatter/ring,alltoall,gather/direct --ranks 3");
    crate::fails(&format!("bench -e 100T --device {device}"), 3, "out of memory");

    // One rank on the device and one on the host; then the same, but the device is missing.
    let script =
        r#"[ $IBCOMM_RANK = 0 ] && set cpu; "$0" check ring 1M i 2*i --device $1; echo $?"#;
    for (variables, codes) in [(&[][..], "\n0\n0\n"), (hidden, "3\n3\n")] {
        let mut mixed = ibcomm("run -n 2 sh -c");
        let output = mixed.args([script, IBCOMM, device]).envs(variables.to_vec()).output();
        let ended = Ended::with(0, output.unwrap());
        assert!(ended.stdout.ends_with(codes), "{ended:?}");
    }
}

#[test]
fn cuda_works_or_says_why_not() {
    #[cfg(feature = "cuda")]
    check_device("cuda", &[("CUDA_VISIBLE_DEVICES", ""), ("IBCOMM_STAND_IN_GPUS", "0")]);
    #[cfg(not(feature = "cuda"))]
    crate::fails("bench --device CUDA", 4, "this build has no cuda");
}

#[test]
fn opencl_works_or_says_why_not() {
    #[cfg(feature = "opencl")]
    check_device("opencl", &[("OCL_ICD_VENDORS", "/nonexistent"), ("OCL_ICD_FILENAMES", "")]);
    #[cfg(not(feature = "opencl"))]
    crate::fails("check ring 4 1 np --device opencl", 4, "this build has no opencl");
}

#[test]
fn verbs_works_or_says_why_not() {
    let line = "IBCOMM_TRANSPORT=verbs bench -b 8 -e 1M -f 131072 -n 2 --memory buffer";
    #[cfg(feature = "verbs")]
    if is_available("verbs") {
        let table = crate::succeeds(&format!("{line} --counters"));
        assert!(table.contains("# links: verbs\n"), "{table}");
        assert!(table.contains(" 1.00 work requests, at most "), "{table}");
        assert_eq!(table.matches(" 1048576 B sent, 0 B copied, ").count(), 2, "{table}");
        assert_eq!(table.matches(" 0.00 registrations").count(), 4, "{table}");
    } else {
        crate::fails(line, 2, "IBCOMM_TRANSPORT names verbs");
    }
    #[cfg(not(feature = "verbs"))]
    crate::fails(line, 4, "this build has no verbs");
}

use crate::{Ended, IBCOMM, fails, ibcomm, succeeds};

#[track_caller]
fn passes(arguments: &str) {
    assert!(succeeds(&format!("check {arguments}")).starts_with("ok: "), "{arguments}");
}

#[test]
fn every_algorithm_gives_the_sum() {
    for algorithm in
        ["ring", "rabenseifner", "doubling", "Direct", "circulant", "tree", "hierarchical"]
    {
        let line =
            succeeds(&format!("check {algorithm} 100k i*np+p i*np*np+np*(np-1)/2 --ranks 4"));
        let by = algorithm.to_lowercase();
        assert_eq!(
            line,
            format!("ok: sum of 25600 i32 by {by}; ranks: 4; links: shm; device: cpu\n")
        );
    }
    passes("auto 0 1 2 --memory buffer");
    passes("IBCOMM_CHUNKSIZE=2 ring 10 n+nb 30 -d i16");
}

#[test]
fn integers_are_exact_and_wrap() {
    passes("ring 1k 100+i 300+3*i -d int8 --ranks 3");
    passes("ring 1k i*1000/3 2*(i*1000/3) -d u8");
    passes("ring 1k 2^63+i+p 2*i+1 -d u64");
    passes("ring 1k 9007199254740993+p 9007199254740994 -d i64 -o max");
    passes("ring 1k 1<<p 2^np-1 -o or --ranks 5");
    fails("check ring 1k 9007199254740993 9007199254740992 -d i64 -o max", 5, "9007199254740993");
}

#[test]
fn expressions_may_start_with_a_minus() {
    passes("ring 64 -i -np*i");
    passes("-d i64 ring 64 -p-1 -2 -o min");
}

#[test]
fn floats_may_differ_by_rounding_alone() {
    for data_type in ["f16", "bf16", "f32", "f64"] {
        passes(&format!("ring 8k i/7+p/10 3*i/7+0.3 -d {data_type} --ranks 3"));
        passes(&format!("ring 8k (p-1)*i/7+1/3 1 -d {data_type} --ranks 3"));
        passes(&format!("ring 8k 1+i/n (1+i/n)^np -d {data_type} -o prod --ranks 3"));
        passes(&format!("ring 8k i*1e-8 i*1e-8 -d {data_type} -o avg --ranks 3"));
        fails(&format!("check ring 8k 1 2.05 -d {data_type}"), 5, "is 2.0, expected 2.0");
        fails(&format!("check ring 8k 1 inf -d {data_type}"), 5, "expected inf");
    }
    passes("ring 64 60000 120000 -d f16");
    passes("ring 64 0/p nan -d f32 -o max");
    fails("check ring 4k i 2*i+0.001 -d f32", 5, "1024 of 1024 elements");
}

#[test]
fn a_wrong_expectation_shows_the_first_differences() {
    let stderr = Ended::with(5, ibcomm("check ring 8k 1 np+i/2040").output().unwrap()).stderr;
    assert!(stderr.contains("8 of 2048 elements are wrong:\n  element 2040 is 2, expected 3\n"));
    assert_eq!(stderr.lines().count(), 6, "{stderr}");
}

#[test]
fn a_result_that_is_wrong_on_one_rank_exits_5_on_all() {
    let script = r#""$0" check ring 64 1 np+p/2; echo $?"#;
    let ended = Ended::with(0, ibcomm("run -n 3 sh -c").args([script, IBCOMM]).output().unwrap());
    assert_eq!(ended.stdout, "5\n5\n5\n");
    assert!(ended.stderr.starts_with("ibcomm: rank 2: 16 of 16 elements"), "{ended:?}");
}

#[test]
fn bad_arguments_are_refused() {
    for (arguments, words) in [
        ("ring 64 1", "<EXPECT>"),
        ("star 64 1 2", "unknown algorithm"),
        ("ring 6 1 2", "6 bytes are no whole number of i32"),
        ("ring 64 1 2 -d f32 -o xor", "xor is not defined on f32"),
        ("ring 64 rank 2", "INIT \"rank\": rank is none of the variables"),
        ("ring 64 1 (2", "cannot read EXPECT \"(2\""),
        ("ring 64 0.5 1", "0.5 is no integer"),
        ("ring 64 1/(p-1) 2", "rank 1: cannot evaluate INIT \"1/(p-1)\": it divides by zero"),
        ("ring 64 1 2 --quick", "cannot be used with"),
        ("--matrix -d f32", "cannot be used with"),
        ("--matrix --only ring/f3", "no case \"ring/f3\""),
    ] {
        fails(&format!("check {arguments}"), 1, words);
    }
}

#[test]
fn the_matrix_passes_on_each_link() {
    for (link, ranks) in [("shm", 5), ("tcp", 3)] {
        let report =
            succeeds(&format!("IBCOMM_TRANSPORT={link} check --matrix --quick --ranks {ranks}"));
        let cases: Vec<_> = report.lines().filter_map(|line| line.strip_prefix("ok ")).collect();
        assert!(report.contains(&format!("# links: {link}\n")), "{report}");
        assert!(report.ends_with(&format!("# {} cases, 0 failed\n", cases.len())), "{report}");
        for case in [
            "ring/f32/1021",
            "direct/bf16/0",
            "broadcast/ring/u8/1",
            "sendrecv/u8/32769",
            "allgather/circulant/uneven/u8/62",
            "alltoall/direct/uneven/u8/1",
            "scatter/doubling/u8/0",
            "tags/u8/32769",
            "nonblocking/u8/61",
            "split/alltoall/u8/1021",
        ] {
            assert!(cases.contains(&case), "{report}");
        }
    }
}

#[test]
fn only_narrows_the_matrix() {
    let report = succeeds("check --matrix --only Ring/f32/1,doubling/u8/61 --ranks 1");
    assert!(
        report.ends_with("cpu\nok ring/f32/1\nok doubling/u8/61\n# 2 cases, 0 failed\n"),
        "{report}"
    );
}

/// The data of a case follows from its place in the matrix, which `--quick` moves on one rank.
#[test]
fn the_matrix_reports_a_wrong_result() {
    let script = r#"[ $IBCOMM_RANK = 0 ] && quick=--quick
        IBCOMM_CHUNKSIZE=64k exec "$0" check --matrix $quick --only sendrecv/u8/61"#;
    let ended = Ended::with(5, ibcomm("run -n 2 sh -c").args([script, IBCOMM]).output().unwrap());
    assert!(ended.stdout.contains("\nFAILED sendrecv/u8/61: rank 0 (and 1 more): "), "{ended:?}");
    assert!(ended.stdout.ends_with("# 1 cases, 1 failed\n"), "{ended:?}");
}

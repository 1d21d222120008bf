use serde_json::{Value, json};

use crate::{fails, succeeds};

fn document(arguments: &str) -> Value {
    serde_json::from_str(&succeeds(&format!("plan --json {arguments}"))).unwrap()
}

fn rows(document: &Value) -> impl Iterator<Item = &Value> {
    document["algorithms"].as_array().unwrap().iter()
}

fn time(row: &Value) -> f64 {
    row["time_us"].as_f64().unwrap()
}

#[test]
fn the_table_shows_each_algorithm_that_serves() {
    let table = succeeds("plan All_Gather --ranks 8 --size 8k");
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    let counts = |row: &str| row.split_whitespace().take(4).collect::<Vec<_>>().join(" ");
    let rows: Vec<_> = rows.map(counts).collect();
    assert_eq!(rows, ["ring 7 7168 2", "direct 1 7168 7", "circulant 3 7168 5"]);
    assert_eq!(table.matches("<- auto").count(), 1, "{table}");
}

#[test]
fn auto_takes_the_fastest_on_a_large_uneven_cluster() {
    let mut all = document("allreduce --ranks 16384 --hosts 2047 --rails 8 --size 64M -d half");
    assert_eq!(rows(&all).count(), ibcomm::Algorithm::ALL.len());
    let fastest = rows(&all).min_by(|a, b| time(a).total_cmp(&time(b))).unwrap();
    let expected = json!({
        "version": 1, "collective": "allreduce", "ranks": 16384, "hosts": 2047, "rails": 8,
        "network": "verbs", "size": 64 << 20, "type": "f16", "auto": fastest["algorithm"],
        "algorithms": null,
    });
    all["algorithms"].take();
    assert_eq!(all, expected);
}

#[test]
fn a_poorer_network_takes_longer() {
    let total = |network: &str| -> f64 {
        let line = format!("allreduce --ranks 64 --hosts 8 --size 64M {network}");
        rows(&document(&line)).map(time).sum()
    };
    assert!(total("--rails 8") < total("") && total("") < total("--network TCP"));
}

#[test]
fn auto_is_what_the_library_takes() {
    for (collective, size) in [
        ("allreduce", "320"),
        ("allreduce -d bf16", "640k"),
        ("broadcast", "640k"),
        ("reduce_scatter", "320"),
        ("alltoall", "320"),
        ("barrier", "0"),
    ] {
        let bench = format!("bench {collective} -b {size} -e {size} -n 1 -c 0 --ranks 5 --json");
        let bench: Value = serde_json::from_str(&succeeds(&bench)).unwrap();
        let plan = document(&format!("{collective} --size {size} --ranks 5"));
        assert_eq!(plan["auto"], bench["rows"][0]["algorithm"], "{collective} of {size}");
    }
}

#[test]
fn bad_arguments_are_refused() {
    for (arguments, words) in [
        ("reduce --ranks 0 --size 1k", "from 1 to 1048576"),
        ("reduce --ranks 99999999999 --size 1k", "from 1 to 1048576"),
        ("reduce --ranks 4 --hosts 5 --size 1k", "--hosts is 5, which is more than --ranks, 4"),
        ("reduce --ranks 4", "reduce needs a --size"),
        ("reduce --ranks 4 --size 1k IBCOMM_CHUNKSIZE=0", "IBCOMM_CHUNKSIZE"),
        ("sendrecv --ranks 4 --size 1k", "sendrecv has no algorithms"),
    ] {
        fails(&format!("plan {arguments}"), 1, words);
    }
}

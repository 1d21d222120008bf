use serde_json::{Value, json};

use crate::{Ended, IBCOMM, fails, ibcomm, succeeds};

fn document(arguments: &str) -> Value {
    serde_json::from_str(&succeeds(&format!("bench --json -n 2 -w 1 {arguments}"))).unwrap()
}

fn column(document: &Value, key: &str) -> Value {
    document["rows"].as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

/// Every row must be right, and have bandwidths that follow from its time.
#[track_caller]
fn assert_sound(document: &Value, bus_factor: f64) {
    for row in document["rows"].as_array().unwrap() {
        for half in [&row["out_of_place"], &row["in_place"]] {
            let number = |key: &str| half[key].as_f64().unwrap();
            let algbw = row["size"].as_f64().unwrap() / number("time_us") / 1e3;
            assert!((number("algbw") - algbw).abs() <= 1e-9 * algbw, "{row}");
            assert!((number("busbw") - algbw * bus_factor).abs() <= 1e-9 * algbw, "{row}");
            assert_eq!(half["wrong"], 0, "{row}");
        }
    }
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let table = succeeds("bench -b 8 -e 1K -f 8 -g 1 -d half -o Max -n 3");
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    let rows: Vec<Vec<_>> = rows.map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>(), ["8", "64", "512"]);
    assert_eq!((&rows[1][..5], rows[1].len()), (&["64", "32", "f16", "max", "-1"][..], 13));
    assert_eq!((rows[1][8], rows[1][12]), ("0", "0"));
    let kernels = format!("# kernels: {}\n", ibcomm_reduce::instruction_set());
    for line in [
        "# links: shm\n",
        "# device: cpu\n",
        "# algorithms: ",
        &kernels,
        "# Out of bounds values : 0 OK\n",
    ] {
        assert!(table.contains(line) && table.contains("# Avg bus bandwidth    : "), "{table}");
    }
    assert!(succeeds("bench -e 8 -c 0").contains("N/A"));
}

#[test]
fn json_is_one_document() {
    let mut all = document("IBCOMM_TRANSPORT=tcp -e 16 --ranks 3 --algorithm Ring --memory buffer");
    assert_sound(&all, 4.0 / 3.0);
    assert_eq!(column(&all, "algorithm"), json!(["ring", "ring"]));
    assert_eq!(column(&all, "count"), json!([2, 4]));
    all["rows"].take();
    let expected = json!({
        "version": 1, "collective": "allreduce", "ranks": 3, "links": ["tcp"], "device": "cpu",
        "device_name": "cpu", "kernels": ibcomm_reduce::instruction_set().to_string(),
        "memory": "buffer", "rows": null,
    });
    assert_eq!(all, expected);
}

#[test]
fn all_types_and_operations_are_right() {
    let all = document("-b 1000 -e 1000 -d all -o ALL --ranks 3");
    assert_eq!(all["rows"].as_array().unwrap().len(), 8 * 7 + 4 * 5);
    assert_sound(&all, 4.0 / 3.0);
    let averages = document("-e 8 --datatype all --op avg");
    assert_eq!(column(&averages, "type"), json!(["f16", "bf16", "f32", "f64"]));
}

#[test]
fn the_other_collectives_are_right() {
    let broadcast = document("broadcast -b 100k -e 100k -r all --ranks 3");
    assert_eq!(column(&broadcast, "root"), json!([0, 1, 2]));
    assert_sound(&broadcast, 1.0);
    let reduce = document("reduce -b 100k -e 100k -r all -o max --ranks 3 --algorithm tree");
    assert_eq!(column(&reduce, "algorithm"), json!(["tree", "tree", "tree"]));
    assert_sound(&reduce, 1.0);
    for ranks in 1..=3 {
        assert_sound(&document(&format!("SendRecv -e 1M -f 128 --ranks {ranks}")), 1.0);
    }
    assert_eq!(column(&document("barrier"), "size"), json!([0]));
    assert_sound(&document("-e 8 --ranks 1"), 0.0);
}

#[test]
fn parts_are_counted_as_in_nccl_tests() {
    for name in ["reduce-scatter", "all_gather", "AllToAll", "gather -r 1", "scatter -r 2"] {
        for memory in ["slice", "buffer"] {
            let all = document(&format!("{name} -b 10 -e 100k -f 100 --ranks 3 --memory {memory}"));
            assert_eq!(column(&all, "size"), json!([0, 960, 99_984]), "{name}");
            assert_eq!(column(&all, "count"), json!([0, 80, 8332]), "{name}");
            assert!(all["rows"][2]["algorithm"].is_string(), "{all}");
            assert_sound(&all, 2.0 / 3.0);
        }
    }
}

#[test]
fn counters_are_those_of_one_call() {
    let line = "allgather -b 3k -e 3k --ranks 3 --algorithm ring --counters";
    let all = document(line);
    for placement in ["out_of_place", "in_place"] {
        let counters = &all["rows"][0][placement]["counters"];
        let count = |key: &str| counters[key].as_f64().unwrap();
        assert_eq!((count("sent_bytes"), count("work_requests")), (2048.0, 0.0), "{all}");
        assert!(count("messages") >= 2.0, "{all}");
    }
    let table = succeeds(&format!("bench -n 3 {line}"));
    assert!(table.matches(" messages, 2048 B sent, ").count() == 2, "{table}");
    assert!(document("-e 8")["rows"][0]["in_place"].get("counters").is_none());
}

#[test]
fn sizes_step_as_in_nccl_tests() {
    let sizes = |arguments| column(&document(arguments), "size");
    assert_eq!(sizes("--minbytes 1k --maxbytes 3.5KiB --stepbytes 1KB"), json!([1024, 2048, 3072]));
    assert_eq!(sizes("-b 0 -e 16"), json!([0, 8, 16]));
    assert_eq!(sizes("-b 3 -e 30 --stepfactor 3 --warmup_iters 0"), json!([0, 8, 24]));
    assert_eq!(sizes("-b 4 -e 1.5M -f 1"), json!([4, (1 << 20) + 4]));
}

#[test]
fn bad_arguments_are_refused() {
    for (arguments, words) in [
        ("-b 2k -e 1k", "-b is 2048 bytes, which is more than -e, 1024"),
        ("-b lots", "expected a size"),
        ("-i 0", "-i must not be zero"),
        ("-i 1", "over 100000 sizes"),
        ("-i 8 -f 2", "either -f or -i"),
        ("-n 0", "--iters"),
        ("-d f8", "unknown data type"),
        ("-d int32 -o avg", "avg is not defined on i32"),
        ("--algorithm star", "hierarchical, or auto"),
        ("-g 8", "use --ranks"),
        ("--ranks 0", "from 1 to 4096"),
        ("broadcast -r 2", "the ranks are 0 to 1"),
        ("--device cuda --memory buffer", "host memory"),
        ("-e 1000000T", "no memory for an array"),
    ] {
        fails(&format!("bench {arguments}"), 1, words);
    }
}

#[test]
fn under_a_launcher_it_is_one_rank() {
    let launched = |arguments: &str| {
        ibcomm("run -n 3").arg(IBCOMM).args(arguments.split(' ')).output().unwrap()
    };
    let table = Ended::with(0, launched("bench -e 8 -n 1 --ranks 3")).stdout;
    assert_eq!(table.matches("# ranks: 3").count(), 1, "{table}");
    let refusal = Ended::with(1, launched("bench --ranks 2")).stderr;
    assert!(refusal.contains("--ranks is 2, but ibcomm run started 3"), "{refusal}");
}

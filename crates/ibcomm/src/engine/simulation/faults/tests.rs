use std::collections::BTreeSet;

use super::Faults;

#[test]
fn fault_schedules_keep_every_promise_and_come_to_light_in_every_way() {
    let faults = Faults::new().unwrap();
    let run = |seed| faults.run(seed).unwrap_or_else(|breach| panic!("seed {seed}: {breach}"));
    let outcomes: BTreeSet<_> = (1..=2000).map(run).collect();
    for expected in [
        ["dies", "link"],
        ["aborts", "news"],
        ["aborts", "bad loan"],
        ["stops for long", "bad loan"],
        ["is late", "unharmed"],
        ["link breaks", "link"],
        ["link is cut", "timeout"],
        ["type", "stamp"],
        ["root", "inquiry"],
    ] {
        assert!(outcomes.contains(&expected), "no {expected:?} among {outcomes:?}");
    }
}

#[test]
fn a_seed_fixes_how_a_schedule_ends() {
    let faults = Faults::new().unwrap();
    (0..30).for_each(|seed| assert_eq!(faults.run(seed), faults.run(seed), "seed {seed}"));
}

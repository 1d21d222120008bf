use ibcomm_collectives::{Algorithm, Collective, Plan, check};

fn check_allreduce(algorithm: Algorithm) {
    for ranks in (1..=64).chain([67, 97, 131]) {
        let plans: Vec<Plan> = (0..ranks).map(|rank| algorithm.allreduce(rank, ranks)).collect();
        assert_eq!(check(Collective::Allreduce, &plans), Ok(()), "{ranks} ranks");
    }
}

#[test]
fn ring() {
    check_allreduce(Algorithm::Ring);
}

#[test]
fn rabenseifner() {
    check_allreduce(Algorithm::Rabenseifner);
}

#[test]
fn doubling() {
    check_allreduce(Algorithm::Doubling);
}

#[test]
fn direct() {
    check_allreduce(Algorithm::Direct);
}

#[test]
fn broadcasts() {
    for algorithm in [Algorithm::Ring, Algorithm::Doubling, Algorithm::Direct] {
        for ranks in (1..=64).chain([97]) {
            for root in [0, ranks / 2, ranks - 1] {
                let plan = |rank| algorithm.broadcast(rank, ranks, root).unwrap();
                let plans: Vec<Plan> = (0..ranks).map(plan).collect();
                assert_eq!(
                    check(Collective::Broadcast(root), &plans),
                    Ok(()),
                    "{algorithm} {ranks} {root}"
                );
            }
        }
    }
}

#[test]
fn names_are_read_as_people_type_them() {
    for &algorithm in Algorithm::ALL {
        assert_eq!(format!(" {algorithm} ").to_uppercase().parse(), Ok(algorithm));
    }
    let error = "rign".parse::<Algorithm>().unwrap_err().to_string();
    assert_eq!(
        error,
        "unknown algorithm \"rign\": expected one of ring, rabenseifner, doubling, direct"
    );
}

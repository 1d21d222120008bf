//! Lays a ring over the hosts, so that it leaves each on the rail by which it enters the next.
//!
//! A host with several ranks is entered and left by different ones, which may not share a rail, so
//! the choices depend on each other all the way round. Dynamic programming finds the best.

/// A rail of one host, with the ranks by which a ring would enter and leave on it.
struct Gate {
    rail: usize,
    entry: usize,
    exit: usize,
}

/// The best way from the start to one gate of a host, as its exit.
#[derive(Clone, Copy)]
struct Way {
    rail_changes: usize,
    entry_gate: usize,
    previous_exit_gate: usize,
}

/// The ranks in ring order. `hosts` holds them in their seats, and `rails` is by rank.
pub(crate) fn through(hosts: &[Vec<usize>], rails: &[usize]) -> Vec<usize> {
    if hosts.len() <= 1 {
        return hosts.concat();
    }
    let gate = |ranks: &[usize]| Gate {
        rail: rails[ranks[0]],
        entry: ranks[0],
        exit: ranks[ranks.len() - 1],
    };
    let gates_of =
        |seats: &Vec<usize>| seats.chunk_by(|&a, &b| rails[a] == rails[b]).map(gate).collect();
    let gates: Vec<Vec<Gate>> = hosts.iter().map(gates_of).collect();

    let last = hosts.len() - 1;
    let tours = (0..gates[last].len()).map(|exit| (exit, ways_from(exit, &gates)));
    let best = tours.min_by_key(|(exit, ways)| ways[last][*exit].rail_changes);
    let (mut exit_gate, ways) = best.expect("a host has a rail");

    let mut backwards = Vec::with_capacity(rails.len());
    for ((seats, gates), ways) in hosts.iter().zip(&gates).zip(&ways).rev() {
        let way = ways[exit_gate];
        let (entry, exit) = (gates[way.entry_gate].entry, gates[exit_gate].exit);
        backwards.extend((exit != entry).then_some(exit));
        backwards.extend(seats.iter().rev().filter(|&&rank| rank != entry && rank != exit));
        backwards.push(entry);
        exit_gate = way.previous_exit_gate;
    }
    backwards.reverse();
    backwards
}

/// By host and gate, the best ways that set out from gate `start` of the last host.
fn ways_from(start: usize, hosts: &[Vec<Gate>]) -> Vec<Vec<Way>> {
    // Each exit from the host before: its gate, its rail, and the changes on the way there.
    let mut exits = vec![(start, hosts[hosts.len() - 1][start].rail, 0)];
    let cross = |gates: &Vec<Gate>| {
        let enter = |(entry_gate, gate): (usize, &Gate)| {
            best(exits.iter().map(|&(previous_exit_gate, rail, changes)| Way {
                rail_changes: changes + usize::from(rail != gate.rail),
                entry_gate,
                previous_exit_gate,
            }))
        };
        let entries: Vec<Way> = gates.iter().enumerate().map(enter).collect();
        let leave = |gate: &Gate| {
            let fits = |way: &Way| gates.len() == 1 || gates[way.entry_gate].entry != gate.exit;
            best(entries.iter().copied().filter(fits))
        };
        let ways: Vec<Way> = gates.iter().map(leave).collect();
        exits = (0..gates.len()).map(|at| (at, gates[at].rail, ways[at].rail_changes)).collect();
        ways
    };
    hosts.iter().map(cross).collect()
}

fn best(ways: impl Iterator<Item = Way>) -> Way {
    ways.min_by_key(|way| way.rail_changes).expect("every gate can be reached")
}

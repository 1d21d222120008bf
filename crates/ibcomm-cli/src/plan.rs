//! `ibcomm plan`.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ibcomm::internal::{DEFAULT_CHUNK_BYTES, parse_size};
use ibcomm::{Algorithm, DataType};
use ibcomm_bootstrap::internal::variable;
use ibcomm_collectives::Layout;
use ibcomm_collectives::internal::{self as cost, CostModel, Demand, Prediction};
use serde::Serialize;

use crate::collective::Collective;
use crate::launch::parse_count;
use crate::output;

/// Of the JSON document. It changes when a key goes, or changes its meaning.
const VERSION: u32 = 1;
const MOST_RANKS: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// What to predict
    #[arg(ignore_case = true)]
    collective: Collective,
    /// The ranks of the job
    #[arg(long, value_name = "N", value_parser = parse_count::<MOST_RANKS>)]
    ranks: usize,
    /// The hosts that they are spread over, as evenly as they go
    #[arg(long, value_name = "H", value_parser = parse_count::<MOST_RANKS>, default_value_t = 1)]
    hosts: usize,
    /// The network adapters of each host
    #[arg(long, value_name = "R", value_parser = parse_count::<MOST_RANKS>, default_value_t = 1)]
    rails: usize,
    /// The links between hosts
    #[arg(long, ignore_case = true, default_value = "verbs")]
    network: Network,
    /// The whole array, in bytes or as 4k, 1.5G and so on. A barrier needs none
    #[arg(long, value_parser = parse_size)]
    size: Option<usize>,
    /// The type of the elements
    #[arg(short, long, value_name = "TYPE", default_value = "f32")]
    datatype: DataType,
    /// Print one JSON document in place of the table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Network {
    Verbs,
    Tcp,
}

#[derive(Serialize)]
struct Report {
    version: u32,
    collective: Collective,
    ranks: usize,
    hosts: usize,
    rails: usize,
    network: Network,
    size: usize,
    #[serde(rename = "type")]
    data_type: String,
    auto: String,
    algorithms: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    algorithm: String,
    rounds: usize,
    bytes_per_rank: usize,
    peers_per_rank: usize,
    time_us: f64,
}

pub fn run(args: &Args) -> Result<u8> {
    let &Args { collective, ranks, hosts, rails, network, datatype, .. } = args;
    ensure!(hosts <= ranks, "--hosts is {hosts}, which is more than --ranks, {ranks}");
    let demand = demand(args)?;
    let remote = match network {
        Network::Verbs => cost::Network::Verbs,
        Network::Tcp => cost::Network::Tcp,
    };
    let layout = Arc::new(layout(ranks, hosts, rails));
    let model = CostModel::new(layout, cost::Network::SharedMemory, remote);

    let row = |&algorithm: &Algorithm| {
        let Prediction { rounds, bytes_per_rank, peers, nanoseconds } =
            model.predict(demand, algorithm)?;
        let (algorithm, time_us) = (algorithm.to_string(), nanoseconds / 1e3);
        Some(Row { algorithm, rounds, bytes_per_rank, peers_per_rank: peers, time_us })
    };
    let report = Report {
        version: VERSION,
        collective,
        ranks,
        hosts,
        rails,
        network,
        size: demand.bytes,
        data_type: datatype.to_string(),
        auto: model.choose(demand, |_| true).to_string(),
        algorithms: Algorithm::ALL.iter().filter_map(row).collect(),
    };
    let text = if args.json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    output::print(text).map(|_| 0)
}

fn demand(&Args { collective, size, datatype, .. }: &Args) -> Result<Demand> {
    let planned = collective.planned();
    let planned = planned.with_context(|| format!("{collective} has no algorithms to compare"))?;
    let size = if collective.has_data() { size } else { Some(0) };
    let size = size.with_context(|| format!("{collective} needs a --size"))?;
    let chunk = variable("IBCOMM_CHUNKSIZE")?.map(|text| {
        let bytes = parse_size(&text).ok().filter(|&bytes| bytes > 0);
        bytes.with_context(|| format!("IBCOMM_CHUNKSIZE={text:?}: expected a size above zero"))
    });
    Ok(Demand {
        collective: planned,
        bytes: size - size % datatype.size(),
        widens: collective.reduces() && datatype.partial_size() > datatype.size(),
        is_even: true,
        chunk_bytes: chunk.transpose()?.unwrap_or(DEFAULT_CHUNK_BYTES),
    })
}

/// Hosts are filled one after the other, and the first ones take the ranks that are left over.
fn layout(ranks: usize, hosts: usize, rails: usize) -> Layout {
    Layout::new((0..hosts).flat_map(|host| {
        let seats = ranks / hosts + usize::from(host < ranks % hosts);
        (0..seats).map(move |seat| (host, seat * rails.min(seats) / seats))
    }))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, ranks, hosts, rails, size, data_type, auto, .. } = self;
        writeln!(f, "# {collective} of {size} bytes of {data_type}")?;
        write!(f, "# ranks: {ranks}; hosts: {hosts}")?;
        if *hosts > 1 {
            write!(f, "; rails: {rails}; network: ")?;
            self.network.serialize(&mut *f)?;
        }
        write!(f, "\n# algorithm     rounds      bytes/rank  peers/rank       time (us)")?;
        for Row { algorithm, rounds, bytes_per_rank, peers_per_rank, time_us } in &self.algorithms {
            let mark = if algorithm == auto { "  <- auto" } else { "" };
            write!(f, "\n{algorithm:13} {rounds:8} {bytes_per_rank:15} {peers_per_rank:11}")?;
            write!(f, " {time_us:15.2}{mark}")?;
        }
        Ok(())
    }
}

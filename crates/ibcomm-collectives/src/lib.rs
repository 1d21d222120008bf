//! Collective algorithms as plans, with a checker and a cost model.
//!
//! A [`Plan`] is one rank's steps over numbered blocks. It knows no element type, link or kind of
//! memory. [`check`] runs all ranks' plans on symbols, with the scheduler that runs them for real.
//!
//! ```
//! use ibcomm_collectives::{Algorithm, Collective, Layout, Place, Plan, Source, check};
//!
//! // A built-in algorithm, for five ranks.
//! let (layout, allreduce) = (Layout::one_host(5), Collective::Allreduce);
//! let ring = (0..5).map(|rank| Algorithm::Ring.plan(allreduce, rank, &layout));
//! check(allreduce, &ring.collect::<Option<Vec<Plan>>>().expect("it has an allreduce"))?;
//!
//! // Another, for three hosts of four ranks.
//! let (layout, gather) = (Layout::uniform(3, 4, 2), Collective::Gather(7));
//! let tree = (0..12).map(|rank| Algorithm::Doubling.plan(gather, rank, &layout));
//! check(gather, &tree.collect::<Option<Vec<Plan>>>().expect("it has a gather"))?;
//!
//! // One of your own: two ranks swap their inputs, and both add them in the same order.
//! let swap = |rank: usize| {
//!     let mut sources = [Source::peer(0, Place::Input), Source::peer(1, Place::Input)];
//!     sources[rank] = Source::local(Place::Input);
//!     let mut plan = Plan::new(1);
//!     plan.send(1 - rank, 0..1, Place::Input);
//!     plan.reduce(0..1, sources, Place::Output);
//!     plan
//! };
//! check(Collective::Allreduce, &[swap(0), swap(1)])?;
//! # Ok::<(), ibcomm_collectives::CheckError>(())
//! ```

#![forbid(unsafe_code)]

mod algorithms;
mod checker;
mod collective;
mod cost;
mod layout;
mod pipeline;
mod plan;
mod schedule;
mod shape;
mod tour;
mod windows;

pub use algorithms::{Algorithm, UnknownAlgorithm};
pub use checker::{CheckError, check};
pub use collective::Collective;
pub use layout::Layout;
pub use plan::{Place, Plan, Source};

/// What sibling crates need. Not part of the stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::cost::{
        COPY, CostModel, Demand, Network, Prediction, Prices, RAIL_CHANGE, REDUCED_BYTE,
    };
    pub use crate::pipeline::{Executor, Offsets, Pipeline, Progress, Started, Work};
    pub use crate::plan::{Action, Step};
    pub use crate::schedule::{Aliasing, Lane, Schedule};
    pub use crate::shape::{Extent, Shape, Widths};
}

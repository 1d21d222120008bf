//! Collective algorithms as plans, with a checker and a cost model.

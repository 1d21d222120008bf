//! Thin owning wrappers over InfiniBand and RoCE verbs.

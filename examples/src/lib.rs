//! Programs to copy from. Each file beside this package's manifest is one, and its first lines say
//! how to build and run it.

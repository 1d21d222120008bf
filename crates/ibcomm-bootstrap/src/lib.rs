//! How the ranks of an ibcomm job find each other.

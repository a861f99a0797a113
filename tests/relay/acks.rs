//! Device acknowledgements.

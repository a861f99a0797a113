//! Replays and cancels rows for an operator.

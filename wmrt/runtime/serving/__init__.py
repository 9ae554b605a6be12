"""The policy server: a planner behind the protocol of openpi."""

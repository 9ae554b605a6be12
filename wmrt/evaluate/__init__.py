"""Measuring a world model: planning success, no-ops, cost ranking, collapse and geometry."""

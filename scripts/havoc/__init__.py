"""The parts of `scripts/chaos`: hosts, faults, callers, the app, and the checker that reads their history."""

"""A simulated 8-GPU box on real processes, under load and faults. See docs/reliability.md."""

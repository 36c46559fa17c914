"""Benchmarks. Each times ours beside its peers in one run; see docs/benchmarks.md."""

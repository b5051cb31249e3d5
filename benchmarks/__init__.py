"""Benchmarks of speed and memory. docs/performance.md gives their methods and results."""

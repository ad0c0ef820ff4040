"""The benchmarks' corruptions."""

"""Support for running a daemon in the demo, tests and benchmarks."""

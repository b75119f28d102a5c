"""Load tests and benchmarks: `python -m loadtests --help`."""

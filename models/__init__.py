"""Models and simulators with known answers, for tests, notebooks and benchmarks."""

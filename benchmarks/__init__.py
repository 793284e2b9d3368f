"""Times flowbridge beside its peers on real brokers. docs/performance.md gives the method."""

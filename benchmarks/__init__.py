"""Times raydata_feed beside its peers. docs/performance.md gives the method."""

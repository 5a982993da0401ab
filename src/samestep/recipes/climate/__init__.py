"""MLPerf HPC DeepCAM: finding tropical cyclones and atmospheric rivers in climate snapshots."""

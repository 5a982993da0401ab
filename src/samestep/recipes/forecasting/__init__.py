"""Motion forecasting: SIMPL on Argoverse 1 and 2, from the raw files to a submission."""

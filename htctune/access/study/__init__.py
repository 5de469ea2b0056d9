"""A sweep in stages, which DAGMan runs: the search, the test of the chosen setting, and the prediction."""

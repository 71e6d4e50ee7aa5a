"""`copt theory`: the algorithms of `copt.exact` on a named MDP, alone or swept through Tune and MLflow."""

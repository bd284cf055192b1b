"""The site and the evaluator of a run whose envs have several agents."""

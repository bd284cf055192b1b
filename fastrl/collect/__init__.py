"""Acting in environments: to gather experience, and to evaluate."""

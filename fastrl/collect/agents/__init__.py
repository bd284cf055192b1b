"""Acting and collecting where each env has several agents, which may take turns."""

"""The loops that join collecting and learning, and all that surrounds them in a run."""

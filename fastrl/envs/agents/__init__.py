"""Environments with several agents: each copy is one env to `Envs`, and `Seats` splits it up."""

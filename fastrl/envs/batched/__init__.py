"""Environments that step a whole batch in one call, on arrays or on tensors."""

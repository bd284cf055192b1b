"""One module per algorithm: its losses, and the learner that applies them."""

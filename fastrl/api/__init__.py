"""What users call from Python, a module for each topic. The command line calls the same."""

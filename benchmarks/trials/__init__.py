"""What run.py measures. Each trial is a function that returns its figures."""

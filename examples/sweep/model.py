"""A simulation that stands for your own: the long-run mean of the logistic map."""


def mean_population(rate, steps=50_000):
    """Return the mean of x over the steps of ``x = rate * x * (1 - x)``."""
    x, total = 0.5, 0.0
    for step in range(steps):
        x = rate * x * (1 - x)
        if x < 0:
            raise ValueError(f"the population is negative at step {step}")
        total += x
    return total / steps

"""How long to wait before trying again."""

from random import uniform


def backoff(failures: int, delay: float = 0.1, max_delay: float = 3.0) -> float:
    """Doubles with each failure. The jitter keeps replicas that failed together from retrying together."""
    doublings = min(failures - 1, 64)
    return min(delay * 2.0**doublings, max_delay) * uniform(0.5, 1.0)

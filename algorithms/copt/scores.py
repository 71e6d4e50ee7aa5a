"""The one formula for a score. It imports nothing, so that reports can be written without torch."""

LENGTH_TOLERANCE = 1.1
"""Episodes whose lengths differ by more than this factor have returns that differ for that reason alone."""


def score(mean_return: float | None, expert_return: float | None) -> float | None:
    """1 at the expert's return. It is return / expert where the expert's is positive, and always rises with return."""
    if mean_return is None or not expert_return:
        return None
    return mean_return / expert_return if expert_return > 0 else 2 - mean_return / expert_return

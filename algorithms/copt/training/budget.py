"""The default budget. It imports nothing, so that an experiment file can be read without torch."""


def default_env_steps(envs: int) -> int:
    """A run's budget unless the user sets one. Each environment needs the time to play out an episode."""
    return max(50_000, 1000 * envs)

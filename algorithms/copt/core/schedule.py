"""What is due after a number of environment steps. It is a function of that number alone, never of timing."""

from fractions import Fraction

from copt.core.method import Method

REFIT_GAPS = (500, 1000, 5000, 10_000, 20_000)


class Schedule:
    """The rounds, updates and reward cycles of one method."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self.for_critic, for_reward, _ = method.reward_cycle
        self.cycle = self.for_critic + for_reward if for_reward else 0

    def for_reward(self, env_steps: int) -> bool:
        """Whether the step after `env_steps` is rolled out for the reward alone."""
        return self.cycle > 0 and env_steps % self.cycle >= self.for_critic

    def round_end(self, env_steps: int) -> int:
        """Where the round that starts at `env_steps` ends. A round serves either the critic or the reward."""
        end = next_multiple(env_steps, self.method.round_steps)
        if self.cycle:
            start = env_steps - env_steps % self.cycle
            end = min(end, start + (self.cycle if self.for_reward(env_steps) else self.for_critic))
        return end

    def cycles(self, env_steps: int) -> int:
        """How many reward cycles are complete."""
        return env_steps // self.cycle if self.cycle else 0

    def updates(self, env_steps: int) -> int:
        """How many updates are due in all."""
        if self.cycle:
            env_steps = self.cycles(env_steps) * self.for_critic + min(env_steps % self.cycle, self.for_critic)
        ratio = Fraction(self.method.updates_per_step).limit_denominator(1 << 20)
        return int(ratio * max(0, env_steps - self.method.learning_starts))

    def next_refit(self, env_steps: int, growth: float) -> int:
        """When annotations that were made at `env_steps` are renewed: after at most `growth` times as many steps again.

        The gaps grow, since each renewal passes over the whole replay and the other networks have to follow it. They
        end on round numbers, as budgets do, so that the last policy has had a whole gap to settle in.
        """
        gap = max(gap for gap in REFIT_GAPS if gap <= max(growth * env_steps, REFIT_GAPS[0]))
        return max(next_multiple(env_steps, gap), self.method.learning_starts)


def next_multiple(value: int, period: int) -> int:
    """The least multiple of `period` above `value`."""
    return (value // period + 1) * period

"""Finds the way of reading demonstrations under which the simulator reproduces them."""

from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from copt.demos.dataset import spans
from copt.demos.replay import TOLERANCE, Replay, looks_clipped, relative_error, step_scale
from copt.spaces import Spaces

CANDIDATE_ROWS = 20_000
ROWS, SEARCH_ROWS, OFFSET_ROWS, REWARD_ROWS = 48, 9, 15, 20
MAX_REPEAT, MAX_REPLAYED_ENDINGS = 8, 2000
CLEARLY_BETTER = 5
"""One reading replaces another if its error is this many times smaller."""


@dataclass(frozen=True)
class Reading:
    """A hypothesis about a file."""

    repeat: int
    order: tuple[int, ...] | None = None
    """The environment's column j is the file's column order[j]."""
    offset: int = 0
    """Observation t goes with the action in row t + offset."""
    normalized: bool = False
    """Actions are in [-1, 1], not in the environment's units."""


def denormalize(action: np.ndarray, spaces: Spaces) -> np.ndarray:
    low, high = np.array(spaces.low, np.float32), np.array(spaces.high, np.float32)
    return low + (action + 1) / 2 * (high - low)


def alphabetical_order(widths: dict[str, int]) -> tuple[int, ...]:
    return _key_order(widths, tuple(sorted(widths)))


def _key_order(widths: dict[str, int], stored: tuple[str, ...]) -> tuple[int, ...]:
    """The `order` of a file that holds the parts of a Dict observation in the order `stored`."""
    starts = dict(zip(stored, np.cumsum([0, *(widths[key] for key in stored)]).tolist(), strict=False))
    return tuple(starts[key] + i for key, width in widths.items() for i in range(width))


class Diagnosis:
    """`reading` is the best one found; `error` its median error, and `stated_error` that of the file as it stands.

    Medians, because valid data need not replay everywhere: contacts amplify rounding, and observations get clipped.
    """

    def __init__(self, replay: Replay, repeat: int) -> None:
        self._replay, self._episodes = replay, replay.episodes
        self._rng = np.random.default_rng(0)
        self._choose_candidates()

        # A system at rest replays under any reading, so prefer rows that move.
        movement = np.mean(np.abs(self._next_obs - self._obs) / self._scale, axis=1)
        self._sample = self._draw(np.minimum(movement, 1) + 1e-6, ROWS)
        self.rows = len(self._sample)
        stated = Reading(repeat)
        self.stated_error = self._error(stated, self._sample)
        reading = self._with_offset(stated if self.stated_error <= TOLERANCE else self._search(stated))
        self.error = self._error(reading, self._sample)
        self.explained = self.error <= max(TOLERANCE, min(self.stated_error, 1) / CLEARLY_BETTER)
        self.reading = reading if self.explained else stated

    def rewards_agree(self) -> bool:
        """Whether the stored rewards are this environment's. Tasks that share a body differ in nothing else."""
        if self._episodes.reward is None:
            return True
        rows, steps = self._rows[:REWARD_ROWS], self._steps[:REWARD_ROWS]
        starts = zip(rows, self._episodes.action[steps], strict=True)
        replayed = np.array([self._replay.step(row, action, self.reading.repeat).reward[-1] for row, action in starts])
        stored = self._episodes.reward[steps]
        differing = np.sum(~np.isclose(replayed, stored, rtol=0.02, atol=0.01))
        return bool(differing <= max(2, np.sum((replayed != 0) | (stored != 0)) / 2))

    def replays(self, landed: np.ndarray, row: int) -> bool:
        """Whether `landed` is, near enough, what was recorded after observation `row`."""
        obs, next_obs = self._episodes.obs[row : row + 2]
        return bool(relative_error(landed, obs, next_obs, self._scale, self._slack) <= TOLERANCE)

    def endings(self, terminated: np.ndarray) -> tuple[np.ndarray, dict[int, tuple[np.ndarray, np.ndarray]]]:
        """Overrule `terminated` wherever the simulator can take the episode's last step.

        Also returns the observation and state that it reached, for terminations whose final observation is missing.
        """
        episodes, repeat, step_from = self._episodes, self.reading.repeat, self._replay.step
        last_rows, last_steps = episodes.obs_edges[:-1] + episodes.steps - 1, episodes.step_edges[1:] - 1
        verdicts, finals = terminated.copy(), {}
        for i, (row, step) in enumerate(zip(last_rows[:MAX_REPLAYED_ENDINGS], last_steps, strict=False)):
            outcome = step_from(row, episodes.action[step], repeat)
            if episodes.has_final[i] and not self.replays(outcome.obs[-1], row):
                continue
            verdicts[i] = outcome.terminated[-1]
            if (
                verdicts[i]
                and episodes.steps[i] > 1
                and step_from(row - 1, episodes.action[step - 1], repeat).terminated[-1]
            ):
                return terminated, {}  # the recording went on past a termination, so its ends follow another rule
            if verdicts[i] and not episodes.has_final[i]:
                finals[i] = outcome.obs[-1], outcome.state
        return verdicts, finals

    def _choose_candidates(self) -> None:
        episodes = self._episodes
        counts = episodes.steps + episodes.has_final - 1
        chosen = self._rng.choice(counts.sum(), min(counts.sum(), CANDIDATE_ROWS), replace=False)
        self._rows = spans(episodes.obs_edges[:-1], counts)[chosen]
        self._steps = spans(episodes.step_edges[:-1], counts)[chosen]
        self._obs, self._next_obs = episodes.obs[self._rows], episodes.obs[self._rows + 1]
        self._scale = step_scale(self._obs, self._next_obs)
        self._trust = np.where(looks_clipped(self._obs), 1e-3, 1)
        # Logs are often rounded to a few decimals, which shows as the smallest gap between a column's values.
        gaps = np.diff(np.sort(self._obs, axis=0), axis=0)
        self._slack = 1.5 * np.min(gaps, axis=0, where=gaps > 0, initial=np.inf)
        self._slack[self._slack > 0.02] = 0

    def _draw(self, weights: np.ndarray, count: int) -> np.ndarray:
        weights, count = weights * self._trust, min(count, int(np.count_nonzero(weights)))
        return self._rng.choice(len(weights), count, replace=False, p=weights / weights.sum())

    def _actions(self, reading: Reading, sample: np.ndarray | slice) -> np.ndarray:
        steps, edges = self._steps[sample], self._episodes.step_edges
        episode = np.searchsorted(edges, steps, side="right")
        action = self._episodes.action[np.clip(steps + reading.offset, edges[episode - 1], edges[episode] - 1)]
        return denormalize(action, self._replay.env.spaces) if reading.normalized else action

    def _errors(self, reading: Reading, sample: np.ndarray) -> np.ndarray:
        """[reading.repeat]: the median error at each repeat up to the reading's."""
        order = np.array(reading.order or range(len(self._scale)))
        starts = zip(self._rows[sample], self._actions(reading, sample), strict=True)
        landed = np.stack([self._replay.step(row, action, reading.repeat, order).obs for row, action in starts], axis=1)
        obs, next_obs = self._obs[sample][:, order], self._next_obs[sample][:, order]
        return np.median(relative_error(landed, obs, next_obs, self._scale[order], self._slack[order]), axis=1)

    def _error(self, reading: Reading, sample: np.ndarray) -> float:
        return float(self._errors(reading, sample)[-1])

    def _search(self, stated: Reading) -> Reading:
        """The best column order, repeat and units, whatever the offset. Ties go to the plainer reading."""
        spaces, sample = self._replay.env.spaces, self._sample[:SEARCH_ROWS]
        rescalable = set(spaces.low) - {-1} or set(spaces.high) - {1}
        units = [False, True] if rescalable and np.abs(self._episodes.action).max() <= 1 else [False]
        best, least = stated, np.inf
        for order in self._orders(stated):
            for normalized in units:
                longest = Reading(max(MAX_REPEAT, stated.repeat), order, normalized=normalized)
                errors = np.min([self._errors(replace(longest, offset=k), sample) for k in (0, 1, -1)], axis=0)
                errors[stated.repeat - 1] *= 0.99
                if errors.min() < least:
                    best, least = replace(longest, repeat=int(errors.argmin()) + 1), errors.min()
                if least <= TOLERANCE / CLEARLY_BETTER:
                    return best
        return best

    def _orders(self, stated: Reading) -> list[tuple[int, ...] | None]:
        widths, columns = self._replay.env.obs_widths, tuple(range(len(self._scale)))
        orders = [alphabetical_order(widths)] if widths else []
        if self._replay.uses_stored_states:
            # The simulator's outcome does not depend on the order, so each of its columns can be looked for.
            starts = zip(self._rows[self._sample], self._actions(stated, self._sample), strict=True)
            landed = np.array([self._replay.step(row, action, stated.repeat).obs[-1] for row, action in starts])
            recorded = self._next_obs[self._sample]
            orders.append(tuple(int(np.median(np.abs(recorded.T - column), axis=1).argmin()) for column in landed.T))
        if len(columns) <= 4:
            orders += permutations(columns)
        elif 1 < len(widths) <= 3:
            orders += [_key_order(widths, stored) for stored in permutations(widths)]
        return [None, *(order for order in dict.fromkeys(orders) if order != columns and len(set(order)) == len(order))]

    def _with_offset(self, reading: Reading) -> Reading:
        """A smooth or saturated expert hides a shift in most rows, so judge it where the action changes."""
        here = self._actions(reading, slice(None))
        for shifted in replace(reading, offset=1), replace(reading, offset=-1):
            change = np.abs(self._actions(shifted, slice(None)) - here, dtype=np.float64).reshape(len(here), -1).sum(1)
            if change.any():
                sample = self._draw(change**2, OFFSET_ROWS)
                error = self._error(reading, sample)
                if error > TOLERANCE / 10 and self._error(shifted, sample) < error / CLEARLY_BETTER:
                    return shifted
        return reading

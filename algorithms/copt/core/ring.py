"""Where one run's steps go in the replay's tables, and which are dropped. It is bookkeeping in NumPy, on the host.

A *step* is an observation with the action, reward and flags that led to it, linked to the steps before and after it.
An episode's first observation is a step that nothing led to. Every other step is a transition, and is listed in a
queue, from which batches are drawn. Steps are known here by serial number, counted from the first ever stored.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from copt.core.batch import Rows

LOOP = -1
"""In the queue, the transition from the absorbing state to itself. It needs no step of its own."""


class Writes(NamedTuple):
    """(positions, values) for each of the replay's tables."""

    steps: tuple[np.ndarray, np.ndarray]
    links: tuple[np.ndarray, np.ndarray]
    queue: tuple[np.ndarray, np.ndarray]
    sources: np.ndarray = np.zeros(0, np.int64)
    """For each written step, its observation's place among the rows' `obs` followed by their `next_obs`."""


def slots_for(transitions: int) -> int:
    """Steps that hold so many transitions, unless there are many and their episodes last under four steps."""
    return transitions + max(transitions // 4, min(transitions, 4096))


class Ring:
    """The newest `capacity` transitions in `slots` steps, which lie in the tables from `offset` and `queue_offset` on.

    An episode is continued only if its latest step is among the newest `reach`: one that was joined to a step about to
    be overwritten would take all the transitions in between out of the queue with it.
    """

    def __init__(self, capacity: int, slots: int, *, reach: int, offset: int, queue_offset: int, loop: int) -> None:
        self.capacity, self.slots, self.reach = capacity, slots, max(1, reach)
        self.offset, self.queue_offset, self.loop = offset, queue_offset, loop
        self.stored = 0
        self.first = self.written = 0
        """The queue holds the entries from `first` up to `written`, counted from the first ever queued."""
        self.links = np.zeros((slots, 2), np.int64)
        """The steps before and after each; itself where there is none."""
        self.queued_until = np.zeros(slots, np.int64)
        """The value of `first` at which each step's transition has left the queue."""
        self.queue = np.zeros(capacity, np.int64)
        self.latest = np.zeros(0, np.int64)
        """Each environment's latest step, or -1 if its episode ended there."""
        self.latest_obs = np.zeros((0, 1), np.float32)

    def slot(self, serial: np.ndarray) -> np.ndarray:
        """Where steps lie in the replay's tables."""
        return np.where(serial == LOOP, self.loop, self.offset + serial % self.slots)

    def add(self, rows: Rows, *, expert: bool, absorbing: bool) -> Writes:
        """Store rows. With `absorbing`, a loop is queued after them for each termination."""
        count, width = rows.obs.shape
        obs, next_obs = rows.obs.astype(np.float32, copy=False), rows.next_obs.astype(np.float32, copy=False)
        if (new := rows.env.max() + 1 - len(self.latest)) > 0:
            self.latest = np.append(self.latest, np.full(new, -1))
            self.latest_obs = np.concatenate((self.latest_obs.reshape(-1, width), np.zeros((new, width), np.float32)))
        order = np.argsort(rows.env, kind="stable")
        opens = np.diff(rows.env[order], prepend=-1) > 0
        firsts, lasts = order[opens], order[np.roll(opens, -1)]
        envs, ended = rows.env[firsts], rows.last | rows.terminated
        before = np.empty(count, np.int64)
        before[order] = np.roll(order, 1)
        joined = (np.arange(count) - before <= self.reach) & ~ended[before] & (next_obs[before] == obs).all(1)
        recent = self.latest[envs] >= np.maximum(0, self.stored + firsts - self.reach)
        joined[firsts] = recent & (self.latest_obs[envs] == obs[firsts]).all(1)

        place = np.cumsum(2 - joined) - 1
        previous = place[before]
        previous[firsts] = self.latest[envs] - self.stored
        back = np.zeros(place[-1] + 1, np.int64)
        back[place] = np.where(joined, place - previous, 1)
        action = rows.action.reshape(count, prod(rows.action.shape[1:]))
        steps = np.zeros((len(back), width + action.shape[1] + 3), np.float32)
        steps[place[~joined] - 1, :width] = obs[~joined]
        steps[place, :width], steps[place, width:-3] = next_obs, action
        steps[place, -3], steps[place, -2], steps[:, -1] = rows.reward, rows.terminated, expert

        self.latest[envs] = np.where(ended[lasts], -1, self.stored + place[lasts])
        self.latest_obs[envs] = next_obs[lasts]
        loops = np.full(absorbing * np.count_nonzero(rows.terminated), LOOP)
        writes = self._append(steps, back, np.concatenate((self.stored + place, loops)))
        sources = np.empty(len(back), np.int64)
        sources[place], sources[place[~joined] - 1] = count + np.arange(count), np.flatnonzero(~joined)
        return writes._replace(sources=sources[len(back) - len(writes.steps[0]) :])

    def _append(self, steps: np.ndarray, back: np.ndarray, queue: np.ndarray) -> Writes:
        """`back` says how long before each step the previous one of its episode was stored, or is 0."""
        slots, links, start = self.slots, self.links, self.stored
        self.stored += len(steps)
        oldest = max(0, self.stored - slots)
        overwritten = np.arange(max(0, start - slots), min(oldest, start))
        orphans = links[overwritten % slots, 1]
        # A transition whose first observation is overwritten leaves the queue, and all older ones leave with it.
        self.first = self.queued_until[orphans % slots].max(initial=self.first)
        orphans = orphans[orphans >= oldest]
        links[orphans % slots, 0] = orphans

        kept = slice(max(0, oldest - start), None)
        serial = np.arange(start, self.stored)[kept]
        previous = np.where(serial - back[kept] < oldest, serial, serial - back[kept])
        links[serial % slots] = np.stack((previous, serial), 1)
        links[previous[previous < serial] % slots, 1] = serial[previous < serial]
        relinked = np.concatenate((orphans, previous[previous < start], serial))

        number, real = self.written + np.arange(len(queue)), queue != LOOP
        self.written += len(queue)
        lost = queue[real] - back[queue[real] - start] < oldest
        self.first = int(max(self.first, self.written - self.capacity, number[real][lost].max(initial=-1) + 1))
        queue, number, real = (column[number >= self.first] for column in (queue, number, real))
        self.queued_until[serial % slots] = 0
        self.queued_until[queue[real] % slots] = number[real] + 1
        self.queue[number % self.capacity] = queue
        return Writes(
            (self.slot(serial), steps[kept]),
            (self.slot(relinked), self.slot(links[relinked % slots])),
            (self.queue_offset + number % self.capacity, self.slot(queue)),
        )

    @property
    def held(self) -> np.ndarray:
        """The steps in the ring, oldest first."""
        return np.arange(max(0, self.stored - self.slots), self.stored)

    @property
    def queued(self) -> np.ndarray:
        """The queue's entries, oldest first."""
        return self.queue[np.arange(self.first, self.written) % self.capacity]

    def state(self) -> dict[str, np.ndarray]:
        """All but the steps themselves, counted from the oldest held, so that it does not depend on the capacity."""
        held, oldest = self.held, max(0, self.stored - self.slots)
        return {
            "back": (held - self.links[held % self.slots, 0]).astype(np.int32),
            "queue": np.maximum(self.queued - oldest, LOOP).astype(np.int32),
            "latest": np.maximum(self.latest - oldest, -1),
            "first": np.array(self.first),
        }

    def load(self, state: dict[str, np.ndarray], obs_dim: int) -> Writes:
        """Start again from `state`, which also has the held `steps`."""
        steps, self.latest = state["steps"], state["latest"].copy()
        self.stored = 0
        self.first = self.written = state["first"].item()
        self.latest_obs = np.zeros((len(self.latest), obs_dim), np.float32)
        self.latest_obs[self.latest >= 0] = steps[self.latest[self.latest >= 0], :obs_dim]
        return self._append(steps, state["back"].astype(np.int64), state["queue"].astype(np.int64))

    def clear(self) -> None:
        """Forget every step."""
        self.stored = self.first = self.written = 0
        self.latest[:] = -1

"""The repairs that `copt demos check` proposes."""

from dataclasses import replace

import numpy as np

from copt.demos.dataset import NOT_TERMINATED, Demos, Episodes, spans
from copt.demos.options import ReadOptions
from copt.errors import InputError


def repair(demos: Demos, options: ReadOptions) -> Demos:
    """Apply `column_order`, `action_offset` and `action_repeat`. The other repairs need the environment."""
    if not demos.has_actions:
        options.refuse_action_repairs()
    if options.column_order is None and not options.action_offset and not options.action_repeat:
        return demos
    episodes = demos.episodes
    if options.column_order is not None:
        order = np.array(options.column_order, np.int64)
        if not len(order) or order.min() < 0 or order.max() >= demos.obs_dim:
            raise InputError(f"column_order must name columns from 0 to {demos.obs_dim - 1}.")
        episodes = replace(episodes, obs=episodes.obs.take(order, axis=1))
        demos = replace(demos, parts=(), former_parts=demos.parts)
    if options.action_offset:
        episodes = shift_actions(episodes, options.action_offset)
    return replace(demos, episodes=episodes, action_repeat=options.action_repeat or demos.action_repeat)


def shift_actions(episodes: Episodes, offset: int) -> Episodes:
    """Pair observation t with the action in row t + offset of its episode, dropping what is left without a partner."""
    lost = abs(offset)
    if lost >= episodes.steps.max():
        raise InputError(f"action_offset {offset} leaves no steps: the longest episode has {episodes.steps.max()}.")
    kept = episodes.steps > lost
    steps, has_final, ending = episodes.steps[kept] - lost, episodes.has_final[kept], episodes.ending[kept]
    if offset > 0:  # the first observation left without an action becomes the final one
        has_final, ending = np.ones_like(has_final), np.where(has_final | (lost > 1), NOT_TERMINATED, ending)
    first_step = episodes.step_edges[:-1][kept]
    rows = spans(episodes.obs_edges[:-1][kept] + max(-offset, 0), steps + has_final)
    action = episodes.action[spans(first_step + max(offset, 0), steps)]
    changed = {"action": action, "steps": steps, "has_final": has_final, "ending": ending}
    return episodes.select(kept, spans(first_step + lost, steps), rows, **changed)

"""The command-line flags that describe an environment, and a saved policy to play in it."""

from __future__ import annotations

import argparse
import json
import shlex
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from copt.envs import EnvSpec, make_env, reports_success
from copt.envs.spec import PIXELS
from copt.errors import InputError
from copt.redaction import masked_paths

if TYPE_CHECKING:
    from copt.core.policy import Policy

MAX_EPISODES = 100_000


def add_env_flags(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    """All but --action-repeat, which comes with the reader's flags or the policy's."""
    group = parser.add_argument_group("the environment")
    group.add_argument("--env", required=required, help="dm_control/DOMAIN-TASK, a Gymnasium id or module:factory")
    group.add_argument("--env-kwargs", type=_mapping, metavar="JSON", help="its arguments, as in '{\"g\": 9.81}'")
    group.add_argument("--obs-keys", metavar="NAMES", help="the parts of a Dict observation to use, in order")
    group.add_argument("--pixels", action="store_true", default=None, help="see a dm_control task by its camera alone")
    group.add_argument("--policy-keys", metavar="NAMES", help="the parts of the observation that a policy may read")
    group.add_argument("--max-episode-steps", type=int, metavar="N", help="the time limit")
    group.add_argument("--success-key", metavar="KEY", help="the info key that reports success")
    group.add_argument("--action-bounds", type=_bounds, metavar="JSON", help="[low, high], as in '[-1, 1]'")


def spec_from_flags(args: argparse.Namespace, base: EnvSpec | None = None) -> EnvSpec:
    """`base`, by default plain --env, with whatever else the flags say."""
    kwargs = args.env_kwargs
    if base and kwargs and all(masked_paths({key: base.kwargs.get(key)}) for key in kwargs):
        kwargs = base.kwargs | kwargs  # only the secrets that were not stored, so the other arguments stay
    given = {
        "kwargs": kwargs,
        "obs_keys": _names(args.obs_keys),
        "pixels": args.pixels,
        "policy_keys": _names(args.policy_keys),
        "max_episode_steps": args.max_episode_steps,
        "success": args.success_key,
        "action_bounds": args.action_bounds,
        "action_repeat": vars(args).get("action_repeat", vars(args).get("read_action_repeat")),
    }
    return replace(base or EnvSpec(args.env), **{name: value for name, value in given.items() if value is not None})


def add_policy_flags(parser: argparse.ArgumentParser) -> None:
    """A saved policy, the episodes to play with it, and the flags that change its environment."""
    parser.add_argument("policy", type=Path, metavar="POLICY", help="a folder with policy.json, as in DIR/policies/RUN")
    parser.add_argument("--episodes", type=_within(1, MAX_EPISODES), default=10, metavar="N", help="default: 10")
    parser.add_argument("--seed", type=_within(0, 2**63), default=0, metavar="S", help="default: 0")
    parser.add_argument("--action-repeat", type=int, metavar="N", help="default: the policy's own, as is --env")
    add_env_flags(parser)


def policy_from_flags(args: argparse.Namespace, *, all_parts: bool = True) -> tuple[Policy, EnvSpec]:
    """The saved policy, and an environment that it fits: the one it was trained in, unless the flags differ.

    The parts outside its `policy_keys` are observed only with `all_parts`, and only in that very environment.
    """
    import torch

    from copt.core.policy import Policy

    torch.set_num_threads(1)  # batches are small, and results then do not depend on the machine's cores
    policy = Policy.load(args.policy)
    spec = spec_from_flags(args, _base_spec(policy, args, all_parts))
    if hidden := {key: value for key, value in spec.kwargs.items() if masked_paths({key: value})}:
        raise InputError(
            f"This policy's environment takes the secret {', '.join(masked_paths(hidden))}, which is not stored with "
            f"it. Add --env-kwargs {shlex.quote(json.dumps(hidden))} with the real value in place of ***."
        )
    with closing(make_env(spec)) as env:
        env.require(policy.spaces, "policy", acting_only=True)
    if spec.success:
        reports_success(spec)  # refuses a key that the environment never gives
    return policy, spec


def _base_spec(policy: Policy, args: argparse.Namespace, all_parts: bool) -> EnvSpec:
    name = args.env
    try:
        own = EnvSpec(**policy.info["env"])
    except (KeyError, TypeError):
        if name is None:
            raise InputError("This policy does not say which environment it is for. Give --env.") from None
        return EnvSpec(name)
    if name is None and own.imports_code:
        raise InputError(
            f"This policy's environment is {own.id!r}, and building it runs that module's code with the arguments "
            f"{own.kwargs}. If you trust it, name it yourself with --env."
        )
    same = name in (None, own.id)
    if policy.spaces.hidden and not (same and all_parts and not args.obs_keys):
        read = dict.fromkeys(str(part.path[0]) for part in policy.spaces.policy_parts)
        own = replace(own, obs_keys=tuple(read), pixels=False, policy_keys=None)
    if same:
        return own
    # Without the keys, a dm_control task would not offer its camera, and an unsupported part would be refused.
    needed = (own.obs_keys or (PIXELS,)) if policy.spaces.hidden or own.renders else None
    with closing(make_env(EnvSpec(name, args.env_kwargs or {}, obs_keys=needed))) as env:
        keys = own.obs_keys if set(own.obs_keys or ()) <= set(env.obs_widths) else None
        bounds = None if env.spaces.discrete else own.action_bounds
    return EnvSpec(name, action_repeat=own.action_repeat, obs_keys=keys, action_bounds=bounds)


def _names(text: str | None) -> list[str] | None:
    return [name.strip() for name in text.split(",")] if text else None


def _mapping(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise argparse.ArgumentTypeError(f"expected a JSON object such as '{{\"g\": 9.81}}', not {text!r:.80}")


def _bounds(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError(f"expected JSON such as '[-1, 1]', not {text!r:.80}") from None


def _within(least: int, most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} to {most:,}, not {text}")
        return int(text)

    return count

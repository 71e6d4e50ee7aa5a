"""Decides which columns are observations, actions, rewards and flags: by the user's options, else by their names."""

import re
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache

from copt.demos.options import ReadOptions
from copt.demos.readers.cameras import leading_axes
from copt.demos.readers.columns import Columns, natural_order
from copt.demos.rows import MissingColumns, NoDemos
from copt.errors import unknown

NAMES = {
    "obs": "observations observation obs states state",
    "action": "actions action acts act acs",
    "reward": "rewards reward rews rew next_reward",
    "state": "physics",
    "terminated": "terminations termination terminateds terminated is_terminal",
    "truncated": "truncations truncation truncateds truncated timeouts timeout",
    "done": "episode_terminals dones done terminals terminal next_done is_last",
    "first": "episode_starts episode_start is_first",
    "episode": "episode episode_id episode_index episode_idx episode_number eps_id ep trajectory trajectory_id traj_id",
    "step": "step step_id step_index frame_index timestep time_step t iteration time",
    "time": "timestamp timestamps time_stamp time times t stamp time_s time_sec time_ms time_us time_ns timestamp_ns",
    "mask": "existence_mask valid_mask attention_mask pad_mask padding_mask is_pad is_padding valid is_valid mask",
    "success": "success is_success successful succeeded next_success episode_metadata/success metadata/success",
}
"""Usual names, best first. Case, spaces and dots are ignored."""
_TOPIC_NAMES = {"obs": "field_position", "action": "field_data command cmd"}
"""For logs of ROS topics, where none of the usual names is found."""
_GOALS = ["achieved_goal", "desired_goal"]
NEXT = re.compile(r"(^|_)(next|new)(_|/|$)")
LIKE_ACTIONS = re.compile(r"action|(^|[_/])(acts?|acs|cmds?|commands?|ctrls?|controls?)([_/\[\d]|$)|^[au]s?[_\d]*$")
_NESTED_OBS = re.compile(r"/(obs|observations?)(/|$)")
_KNOWN = re.compile(
    rf"({'|'.join(' '.join(NAMES.values()).split())}|(episode_|traj_)?(lengths|ends|returns)|(task_)?index|indices"
    r"|discounts?|seeds?|unnamed:_0|field_header_.*|field_(velocity|effort)\d+|(agent|unroll)_(index|id))"
    r"|(obs|observations?|(env_)?states?|infos?|next|new|\w*metadata)[_/](?!.*(action|cmd|command)).*"
)
"""The columns that cannot be the actions."""


def assign_roles(columns: Iterable[str], options: ReadOptions) -> dict[str, list[str]]:
    """The columns for each field of `Rows` that the file has."""
    try:
        return dict(_assign(tuple(columns), options))
    except MissingColumns:
        if options.obs or not isinstance(columns, Columns) or any(map(_NESTED_OBS.search, columns)):
            raise
        # Beside images, the other arrays that have a row for each step are taken for the observation's parts.
        if not (images := [name for name in columns.shallow if leading_axes(columns, name) and not NEXT.search(name)]):
            raise
    roles = dict(_assign(tuple(columns), replace(options, obs=tuple(images))))
    lead = columns.form(images[0])[0][: leading_axes(columns, images[0])]
    others = [name for name in unassigned(columns, roles) if columns.form(name)[0][: len(lead)] == lead]
    return dict(_assign(tuple(columns), replace(options, obs=(*images, *others))))


def unassigned(columns: Iterable[str], roles: dict[str, list[str]]) -> list[str]:
    """The columns that have no role, and whose names do not say that they are something other than actions."""
    taken = {name for names in roles.values() for name in names}
    return [name for name in columns if name not in taken and not _KNOWN.fullmatch(plain_name(name))]


@lru_cache(8)  # a folder's files mostly have the same columns
def _assign(columns: tuple[str, ...], options: ReadOptions) -> dict[str, list[str]]:
    plain = {name: plain_name(name) for name in columns}
    roles = {}
    for role in (*NAMES, "next_obs"):
        if (given := getattr(options, role, None)) and not _is_off(role, options):
            patterns = [given] if isinstance(given, str) else given
            roles[role] = [name for pattern in patterns for name in _matches(pattern, plain, NAMES.get(role, ""))]
    taken = {name for names in roles.values() for name in names}
    free = {name: spelled for name, spelled in plain.items() if name not in taken}
    for role, usual in NAMES.items():
        if role in roles or _is_off(role, options):
            continue
        several = role in _TOPIC_NAMES
        words = usual.split()
        if found := _guess(words, free, several=several) or _guess(
            _TOPIC_NAMES.get(role, "").split(), free, several=several
        ):
            roles[role] = found + (_GOALS if found == ["observation"] and free.keys() >= set(_GOALS) else [])
    listed = ", ".join(name[:40] for name in list(plain)[:30]) or "nothing"
    if "obs" not in roles:
        error = MissingColumns if "action" in roles else NoDemos
        raise error(f"Found no observations among: {listed}. Name the columns with --obs (`obs:` in YAML).")
    if "action" not in roles and not options.ignores_actions:
        for name in filter(lambda name: LIKE_ACTIONS.search(plain[name]), unassigned(plain, roles)):
            raise MissingColumns(
                f"Found no actions among: {listed}, though {name[:40]!r} may hold them. Name the columns with --action "
                "(`action:` in YAML), or learn without actions with --action none."
            )
    if "next_obs" not in roles and (following := next_columns(roles["obs"], plain)):
        roles["next_obs"] = following
    # D4RL's `terminals` are real terminations only where another column accounts for the time limits.
    terminals = _guess(["terminals", "terminal"], free, several=False)
    if terminals and ("truncated" in roles or roles["done"] != terminals):
        roles.setdefault("terminated", terminals)
    return roles


def time_column(columns: Iterable[str], options: ReadOptions) -> str | None:
    """The column of time stamps, if there is one."""
    usual = [plain_name(options.time)] if options.time else NAMES["time"].split()
    return next(iter(_guess(usual, {name: plain_name(name) for name in columns}, several=False)), None)


def plain_name(name: str) -> str:
    """A name without its case and punctuation: `%Time (s)` gives time_s."""
    return re.sub(r"[\s._()%-]+", "_", name.lower()).strip("_").removeprefix("expert_")


def _is_off(role: str, options: ReadOptions) -> bool:
    return role in ("action", "time", "mask", "success") and getattr(options, role) in ("none", ("none",))


def _matches(pattern: str, plain: dict[str, str], groups: str) -> list[str]:
    """A name, a group or a pattern; a key of the role's usual group needs no path."""
    for full in (*(f"{group}/{pattern}" for group in groups.split()), pattern):
        if full in plain:
            return [full]
        wanted = plain_name(full)
        found = [name for name, spelled in plain.items() if spelled == wanted or spelled.startswith(wanted + "/")]
        if found := found or [name for name in plain if fnmatchcase(name.lower(), full.lower())]:
            return _counted(found)
    raise MissingColumns(str(unknown("column", pattern, list(plain)[:200])))


def _guess(usual: list[str], plain: dict[str, str], *, several: bool) -> list[str]:
    """A column of a usual name; or, for vectors, a group (obs/x, obs/y) or a family (obs_0, obs_1)."""
    for word in usual:
        if exact := [name for name, spelled in plain.items() if spelled == word]:
            return exact[:1]
        if several:
            member = re.compile(rf"{word}[/_\[\d]")
            family = {name: spelled for name, spelled in plain.items() if member.match(spelled)}
            group = {name: spelled for name, spelled in family.items() if spelled.startswith(f"{word}/")}
            # A family yields to another usual name spelled in full: `actions_logp` is not the action beside `action`.
            if not group and any(other in plain.values() for other in usual):
                continue
            if kept := [name for name, spelled in (group or family).items() if group or not NEXT.search(spelled)]:
                return _counted(kept)
    return []


def _counted(names: list[str]) -> list[str]:
    """Columns that differ only in a number (obs_0, obs_1) in that order, wherever the file has them."""
    is_numbered = "/" not in names[0] and len({re.sub(r"\d+(?=\D*$)", "0", name) for name in names}) == 1
    return sorted(names, key=natural_order) if is_numbered else names


def next_columns(obs: list[str], plain: dict[str, str]) -> list[str]:
    """Each observation column's twin one step on (next_obs/x for obs/x), if all have one."""
    by_spelling = {spelled: name for name, spelled in plain.items()}
    words = NAMES["obs"].split()
    heads = [head for word in words for head in (f"next_{word}", f"new_{word}", f"{word}_next")]
    twins = []
    for spelled in (plain[name] for name in obs):
        rest = next((spelled.removeprefix(word) for word in words if spelled.startswith(word)), None)
        spellings = [f"next_{spelled}", f"{spelled}_next", *(head + rest for head in heads if rest is not None)]
        twins += [by_spelling[twin] for twin in spellings if twin in by_spelling][:1]
    return twins if len(twins) == len(obs) else []

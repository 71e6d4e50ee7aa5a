"""Packs what a cluster lacks into one folder: the experiment, the user's modules, demonstrations and policies."""

import shutil
import site
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from copt.errors import InputError
from copt.files import write_atomic
from copt.redaction import masked
from copt_service.experiment import Experiment
from copt_service.jobs.request import FOLDER, Request, demos_file, digest_of
from copt_service.tuning.tasks import prepare

# Ray Jobs refuses uploads above 100 MiB, and copies each one to every node.
MOST_CODE_BYTES = 75 * 2**20
MOST_DEMOS_BYTES = 20 * 2**20
MOST_BYTES = MOST_CODE_BYTES + MOST_DEMOS_BYTES
_OURS = ("copt", "copt_service", "copt_configs", "__main__")
_NEVER_SENT = shutil.ignore_patterns(".*", "__pycache__")  # a .gitignore would also make Ray drop other files


def pack(
    job_id: str, experiment: Experiment, include: Iterable[Path], bundle: Path, upload: Callable[[Path], None]
) -> None:
    """Fill the empty folder `bundle`. Demonstrations that do not fit go to `upload` instead.

    The experiment must have been checked in this process: its modules are found among those imported.
    """
    _copy_code([*_own_modules(experiment), *map(Path, include)], bundle)
    (bundle / FOLDER).mkdir()
    digests, room = {}, MOST_DEMOS_BYTES
    policies: dict[str, str] = {}
    init = {}
    for task in experiment.each_task():
        prepared = prepare(task, needs_demos=False)
        if task.init:
            init[task.name] = policies.setdefault(task.init, f"{FOLDER}/init/{len(policies)}")
            for name, content in prepared.init_files.items():
                write_atomic(bundle / init[task.name] / name, content)
        if (demos := prepared.demos) is None:
            continue
        draft = demos_file(bundle, "draft")
        demos.save(draft)
        digests[task.name] = digest_of(draft)
        file = draft.replace(demos_file(bundle, digests[task.name]))
        if file.stat().st_size <= room:
            room -= file.stat().st_size
        else:
            upload(file)
            file.unlink()
    if sum(file.stat().st_size for file in bundle.rglob("*") if file.is_file()) > MOST_BYTES:
        raise InputError(
            f"With the policies of `init`, the job exceeds {MOST_BYTES >> 20} MiB. Submit its tasks one at a time."
        )
    Request(id=job_id, experiment=masked(experiment.model_dump(mode="json")), demos=digests, init=init).write(bundle)


def _own_modules(experiment: Experiment) -> set[Path]:
    """The modules that the experiment names, and the imported ones beside them, unless they are installed."""
    places = {
        name: Path(place).resolve()
        for name, module in list(sys.modules.items())
        if "." not in name and name not in _OURS and (spec := getattr(module, "__spec__", None))
        for place in list(spec.submodule_search_locations or [spec.origin] * spec.has_location)[:1]
    }
    ids = [env.id for env in experiment.env] + experiment.method
    named = {name.partition(":")[0].partition(".")[0] for name in ids if ":" in name}
    installed = {Path(folder).resolve() for folder in (*site.getsitepackages(), site.getusersitepackages())}
    folders = {places[name].parent for name in named & places.keys()} - installed
    return {place for place in places.values() if place.parent in folders}


def _copy_code(paths: list[Path], bundle: Path) -> None:
    room = MOST_CODE_BYTES

    def copy(source: str | Path, target: str | Path) -> None:
        nonlocal room
        if (room := room - Path(source).stat().st_size) < 0:
            raise InputError(
                f"With {source}, the code to send exceeds {MOST_CODE_BYTES >> 20} MiB. "
                "Move large files out of it, or install it on the cluster's nodes."
            )
        shutil.copyfile(source, target)

    for path in paths:
        if path.is_dir():
            shutil.copytree(
                path, bundle / path.resolve().name, ignore=_NEVER_SENT, copy_function=copy, dirs_exist_ok=True
            )
        elif path.is_file():
            copy(path, bundle / path.name)
        else:
            raise InputError(f"There is no {path} to include. Name a file or a folder.")

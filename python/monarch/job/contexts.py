"""This module keeps track of which job the command line uses.

Each *context* is a folder in `.monarch`, with a saved job and a `spec` that names the job's
definition. The default file of scripts is a link to the saved job of the active context.
"""

import glob
import importlib
import os
import re
import shutil
import sys
from pathlib import Path

from monarch._runtime.network.key import Key
from monarch.job import _store
from monarch.job._job import DEFAULT_JOB_PATH, JobTrait, job_load, running_job_in
from monarch.job._worker_job import WorkerJob

DEFAULT = "default"
_FOLDER = os.path.dirname(DEFAULT_JOB_PATH)
_STATE = "state.pkl"
# The folder has other entries of these names, above all in the home folder.
_RESERVED = "jobs", "key", "logs", "workspaces"


def set_current_job(spec: str) -> None:
    """Records "module.attribute" as the active context's job. It imports nothing."""
    _split(spec)
    name = active()
    create(name)
    use(name)
    _store.write(str(_spec_file(name)), f"{spec}\n".encode())


def load_current_job() -> JobTrait:
    """Imports the job that `set_current_job` has recorded."""
    if not (spec := spec_of(active())):
        raise FileNotFoundError("no job has been chosen here: run `monarch apply MODULE.ATTRIBUTE`")
    return import_job(spec)


def import_job(spec: str) -> JobTrait:
    module, attribute = _split(spec)
    allow_imports()
    job = getattr(importlib.import_module(module), attribute)
    if not isinstance(job, JobTrait):
        raise TypeError(f"{spec} is a {type(job).__name__}, and not a job such as a SlurmJob")
    return job


def saved_job(file: str) -> JobTrait | None:
    """Loads the job that is saved in `file`. Returns None if there is none, or it never started."""
    allow_imports()  # its class may be the user's
    return running_job_in(os.path.abspath(file))


def forget(file: str) -> None:
    """Removes a saved job's file, and leaves its hosts alone."""
    _store.remove(os.path.realpath(file))


def key_of_saved_job() -> Key | None:
    """Returns the key of the active context's saved job, if there is one that has workers."""
    try:
        job = job_load(state_file(active()))
        return job._key() if isinstance(job, WorkerJob) else None
    except FileNotFoundError:
        return None


def allow_imports() -> None:
    """Lets modules be imported from the working directory, as `python -m` would."""
    if not {"", os.getcwd()} & set(sys.path):
        sys.path.insert(0, os.getcwd())


def _split(spec: str) -> tuple[str, str]:
    module, _, attribute = spec.rpartition(".")
    if (
        not re.fullmatch(r"[\w-]+(\.[\w-]+)*", module)
        or not attribute.isidentifier()
        or attribute == "py"
    ):
        raise ValueError(f"expected MODULE.ATTRIBUTE, as cluster.job for cluster.py, not {spec!r}")
    return module, attribute


def active() -> str:
    if not os.path.islink(DEFAULT_JOB_PATH):
        return DEFAULT
    name, _, file = os.readlink(DEFAULT_JOB_PATH).partition("/")
    if file != _STATE or not _is_name(name):
        raise ValueError(f"{DEFAULT_JOB_PATH} is a link that leads to no context: move it away")
    return name


def names() -> list[str]:
    found = (spec.parent.name for spec in Path(_FOLDER).glob("*/spec"))
    return sorted({DEFAULT, active(), *filter(_is_name, found)})


def _is_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w-]{0,62}", name)) and name not in _RESERVED


def _spec_file(name: str) -> Path:
    return Path(_FOLDER, name, "spec")


def spec_of(name: str) -> str:
    file = _spec_file(name)
    return file.read_text("utf-8-sig").strip() if file.exists() else ""


def _require(name: str) -> None:
    if name not in names():
        raise ValueError(f"there is no context {name!r}, only {', '.join(names())}")


def state_file(name: str) -> str:
    """Returns the file of a context's saved job.

    Until the first context is made, the default context has the plain file that scripts write.
    """
    _require(name)
    is_plain = name == DEFAULT and _is_plain()
    return DEFAULT_JOB_PATH if is_plain else os.path.join(_FOLDER, name, _STATE)


def _is_plain() -> bool:
    return os.path.isfile(DEFAULT_JOB_PATH) and not os.path.islink(DEFAULT_JOB_PATH)


def _set_aside_before_contexts() -> list[str]:
    return sorted(glob.glob(f"{DEFAULT_JOB_PATH}.{'[0-9a-f]' * 8}"))


def files_set_aside(name: str) -> list[str]:
    """Lists the files of the context's jobs that have made way for another."""
    files = [os.path.relpath(file) for file in _store.files_set_aside(f"{_FOLDER}/{name}/{_STATE}")]
    if name == DEFAULT:
        files += _set_aside_before_contexts()
    return files


def moved_to_default(file: str) -> str:
    """Returns where a job that was set aside has gone when the first context was made."""
    return file.replace(DEFAULT_JOB_PATH, f"{_FOLDER}/{DEFAULT}/{_STATE}")


def create(name: str) -> None:
    if not _is_name(name):
        raise ValueError(
            f"{name!r} cannot name a context: use letters, digits, - and _, "
            f"and none of {', '.join(_RESERVED)}"
        )
    _spec_file(name).parent.mkdir(parents=True, exist_ok=name in names())
    _spec_file(name).touch()


def use(name: str) -> None:
    _require(name)
    with _store.locked(DEFAULT_JOB_PATH):
        create(DEFAULT)
        home = os.path.join(_FOLDER, DEFAULT, _STATE)
        if _is_plain():
            if os.path.exists(home):  # the link was removed, and a script has saved a job since
                os.rename(home, _store.aside_path(home, os.urandom(4).hex()))
            os.rename(DEFAULT_JOB_PATH, home)
        for file in _set_aside_before_contexts():
            os.rename(file, moved_to_default(file))
        draft = f"{_FOLDER}/.draft-{os.urandom(8).hex()}"
        os.symlink(f"{name}/{_STATE}", draft)
        os.replace(draft, DEFAULT_JOB_PATH)


def remove(name: str) -> None:
    """Removes a context, which must hold no saved job. The default stays, without its spec."""
    if name == active():
        use(DEFAULT)
    file = state_file(name)
    with _store.locked(file):
        if os.path.exists(file) or files_set_aside(name):
            raise RuntimeError(f"a job has just been saved in the context {name}, which is kept")
        shutil.rmtree(os.path.join(_FOLDER, name))

"""From what a user types to a path: on disk, in stable-worldmodel's (SWM's) store, or on Hugging Face."""

import logging
import os
import re
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from wmrt.errors import Error, first_line
from wmrt.files import PathLike, expand

_HUB_ID = re.compile(r"(?:hf://(?:datasets/|models/)?)?(\w[\w.-]*/\w[\w.-]*)", re.ASCII)

log = logging.getLogger(__name__)


class Kind(NamedTuple):
    name: str  # "checkpoint" or "dataset". SWM keeps them in a folder named for the plural
    suffixes: tuple[str, ...]  # of its files
    hub_prefix: str  # of the folders that SWM downloads into
    download: Callable[[str], Path]  # by hub id


def hub_id(source: PathLike, kind: Kind) -> str | None:
    """`user/repository`, if `source` has that form, does not exist as a path, and has no file's suffix."""
    found = _HUB_ID.fullmatch(os.fspath(source))
    path = expand(source)
    if not found or path.exists() or path.suffix.lower() in kind.suffixes:
        return None
    return found[1]


def locate(source: PathLike, kind: Kind) -> Path:
    """The file or folder that `source` names."""
    path, repository = expand(source), hub_id(source, kind)
    if path.exists():
        return path
    store = expand(os.environ.get("STABLEWM_HOME") or "~/.stable_worldmodel") / f"{kind.name}s"
    names = [f"{path}{suffix}" for suffix in ("", *kind.suffixes)]
    if repository:
        names.append(kind.hub_prefix + repository.replace("/", "--"))
    for stored in (store / name for name in names if not path.is_absolute()):
        if stored.is_file() or (stored.is_dir() and any(stored.iterdir())):
            log.info("Reading %s from %s.", source, stored)
            return stored
    if not repository:
        raise Error(f"No {kind.name} at {path}: no such file or folder.")
    with translate_hub_errors(source, kind.name):
        return kind.download(repository)


@contextmanager
def translate_hub_errors(source: PathLike, kind: str) -> Generator[None]:
    """Raise a failure to download `source`, a `kind` such as "dataset", as an Error that names its cause."""
    try:
        yield
    except Exception as error:  # the hub's errors come from several libraries, with no common base
        if expand(source).parent.is_dir():  # more likely a mistyped path
            summary = f"No {kind} at {os.fspath(source)}: no such file or folder"
        else:
            summary = f"{os.fspath(source)} is not a path here"
        raise Error(f"{summary}, and Hugging Face did not serve it: {_describe_hub_error(error)}") from error


def _describe_hub_error(error: BaseException) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    login = "log in with `hf auth login`, or set HF_TOKEN."
    for cause in (error, error.__cause__):
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, GatedRepoError):
            return f"the repository is gated. Accept its terms on its Hugging Face page, then {login}"
        if isinstance(cause, RevisionNotFoundError):
            return "the repository has no such revision."
        if isinstance(cause, RepositoryNotFoundError) or status in (401, 403):
            return f"the repository does not exist, or is private or gated. If you have access, {login}"
    return first_line(error)

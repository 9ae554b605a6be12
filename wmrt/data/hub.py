"""Datasets by Hugging Face id: LeRobot's local recordings, and the revision to download."""

import logging
import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from wmrt.errors import Error
from wmrt.files import PathLike, expand
from wmrt.locations import Kind, hub_id, locate, translate_hub_errors

# These repositories do not record their task, and have no version tags.
PUBLISHED_TASKS = {
    "quentinll/lewm-cube": "cube",
    "quentinll/lewm-pusht": "pusht",
    "quentinll/lewm-reacher": "reacher",
    "quentinll/lewm-tworooms": "tworoom",
    "galilai-group/ogb_cube_single": "cube",
}

_LEROBOT_INFO = "meta/info.json"
_VERSION_TAGS = ("v3.0", "v2.1", "v2.0")  # each release of LeRobot reads the tag of its own format
_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_ID_WITH_REVISION = re.compile(rf"{_REPOSITORY}@(?P<revision>[\w./-]+)", re.ASCII)
_URI_REVISION = r"@(?P<revision>refs/pr/\d+|[\w.%-]+)"
_SUBDIRECTORY = r"(?P<subdirectory>(/\w[\w.-]*)+)"
_URI = re.compile(rf"hf://datasets/{_REPOSITORY}({_URI_REVISION})?{_SUBDIRECTORY}?/?", re.ASCII)

log = logging.getLogger(__name__)


class HubReference(NamedTuple):
    repository: str
    revision: str | None = None
    subdirectory: str | None = None


def parse_reference(source: PathLike) -> HubReference | None:
    """Parse `user/name[@revision]` or `hf://datasets/user/name[@revision][/subdirectory]`.

    Returns None if `source` has neither form, or is a path.
    """
    if repository := hub_id(source, _DATASET):
        return HubReference(repository)
    match = _URI.fullmatch(os.fspath(source)) or _ID_WITH_REVISION.fullmatch(os.fspath(source))
    if not match or expand(source).exists():
        return None
    revision = match["revision"] and unquote(match["revision"])
    subdirectory = match.groupdict().get("subdirectory")
    return HubReference(match["repository"], revision, subdirectory and subdirectory.removeprefix("/"))


def locate_dataset(source: PathLike, reference: HubReference | None) -> Path:
    """Return the local path of `source`, which is downloaded if needed. `reference` is its parsed form."""
    if reference is None:
        return locate(source, _DATASET)
    if reference.revision or reference.subdirectory:
        with translate_hub_errors(source, _DATASET.name):
            return _download_dataset(*reference)
    local = _get_lerobot_home() / reference.repository
    if not (local / _LEROBOT_INFO).is_file():
        return locate(source, _DATASET)
    if (local / ".cache/huggingface/download").exists():
        # An old LeRobot downloaded this, perhaps in part. A current one downloads it again.
        try:
            return locate(source, _DATASET)
        except Error as error:
            log.info("%s", error)
    log.info("Reading %s from %s.", source, local)
    return local


def _get_lerobot_home() -> Path:
    from huggingface_hub import constants

    return expand(os.environ.get("HF_LEROBOT_HOME") or Path(constants.HF_HOME, "lerobot"))


def _download_dataset(repository: str, revision: str | None = None, subdirectory: str | None = None) -> Path:
    from huggingface_hub import constants, snapshot_download

    if repository.lower() in PUBLISHED_TASKS and not (revision or subdirectory):
        return Path(snapshot_download(repository, repo_type="dataset"))
    # LeRobot has a cache of its own, and what is there need not be downloaded again.
    directory_name = f"datasets--{repository.replace('/', '--')}"
    cache = _get_lerobot_home() / "hub" / directory_name
    if not cache.is_dir():
        cache = Path(constants.HF_HUB_CACHE, directory_name)
    prefix = f"{subdirectory}/" if subdirectory else ""
    revision = revision or _choose_revision(repository, prefix + _LEROBOT_INFO, cache)
    log.info("Reading revision %s of %s.", revision, repository)
    snapshot = snapshot_download(
        repository,
        repo_type="dataset",
        revision=revision,
        cache_dir=cache.parent,
        allow_patterns=[subdirectory, f"{prefix}*"] if subdirectory else None,
    )
    return Path(snapshot, prefix)


def _choose_revision(repository: str, info_path: str, cache: Path) -> str:
    """Return the newest version tag if the repository has `info_path` there, and otherwise `main`."""
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        refs = HfApi().list_repo_refs(repository, repo_type="dataset")
        names = {ref.name for ref in (*refs.branches, *refs.tags)}
    except Exception:  # offline, or the hub is unavailable: choose among the revisions in `cache`
        names = {path.name for path in cache.glob("refs/*")}
        if not names:
            raise
    tag = next((tag for tag in _VERSION_TAGS if tag in names), None)
    if tag is None:
        return "main"
    try:
        hf_hub_download(repository, info_path, repo_type="dataset", revision=tag, cache_dir=cache.parent)
    except RemoteEntryNotFoundError:  # not a LeRobot dataset, so its tags mean something else
        return "main"
    return tag


_DATASET = Kind("dataset", (".h5", ".hdf5", ".lance", ".zst"), "", _download_dataset)

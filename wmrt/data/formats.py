"""From what a user types (a file, a folder, an archive or a Hugging Face id) to an open dataset."""

import logging
import os
import shlex
import shutil
import tarfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from wmrt.data.dataset import Dataset, log_warnings
from wmrt.data.hdf5 import Hdf5Dataset
from wmrt.data.hub import PUBLISHED_TASKS, locate_dataset, parse_reference
from wmrt.data.joined import JoinedDataset
from wmrt.errors import Error, first_line
from wmrt.files import PathLike, cached_file, digest, existing_file

log = logging.getLogger(__name__)

Source = PathLike | Dataset | Sequence[PathLike | Dataset]

_HDF5 = (".h5", ".hdf5")


def open_dataset(source: Source) -> Dataset:
    """Open HDF5, Lance, LeRobot or a zstd archive: by path, by a folder of one, by hub id, or as a list."""
    if isinstance(source, Dataset):
        return source
    if isinstance(source, Sequence) and not isinstance(source, str):
        parts = [open_dataset(each) for each in source]
        if not parts:
            raise Error("Name at least one dataset.")
        return JoinedDataset(parts) if parts[1:] else parts[0]
    reference = parse_reference(source)
    path = locate_dataset(source, reference)
    dataset = _open(path)
    # A hub id is kept as it was given: the cache's copy may be deleted.
    dataset.sources = [os.fspath(source) if reference else str(path.absolute())]
    if reference:
        dataset.task = dataset.task or PUBLISHED_TASKS.get(reference.repository.lower())
    excluded = dataset.excluded_cameras.items()
    dataset.warnings[:0] = [f"Left out the camera {name!r} of {path}. {reason}" for name, reason in excluded]
    log_warnings(dataset.warnings)
    return dataset


def _is_lance(path: Path) -> bool:
    return (path / "_versions").is_dir()


def _is_lerobot(path: Path) -> bool:
    return (path / "meta/info.json").is_file()


def _is_episode_table(path: Path) -> bool:
    """Beside `x.lance`, stable-worldmodel keeps `x_episodes.lance`, which has a row an episode."""
    stem = path.name.removesuffix("_episodes.lance")
    return stem != path.name and _is_lance(path.with_name(f"{stem}.lance"))


def _open(path: Path) -> Dataset:
    _refuse_swms_videos_and_folders(path)
    if path.is_dir() and not (_is_lance(path) or _is_lerobot(path)):
        path = _only_dataset(path)
    if _is_lerobot(path):
        from wmrt.data.lerobot.reading import LeRobotDataset

        return LeRobotDataset(path)
    if _is_lance(path):
        from wmrt.data.lance import LanceDataset  # slow to import

        return LanceDataset(path)
    return Hdf5Dataset(_unpacked(path) if path.suffix.lower() == ".zst" else path)


def _refuse_swms_videos_and_folders(path: Path) -> None:
    """stable-worldmodel's `folder`, `video` and `lance_video` formats."""
    if _is_lance(path) and path.with_name(f"{path.stem}_videos.lance").is_dir():
        path = path.parent
    if (path / "ep_len.npz").is_file() or (path.is_dir() and any(path.glob("*_videos.lance"))):
        names = f"{str(path.absolute())!r}, {f'{path.absolute()}.h5'!r}"
        program = f"from stable_worldmodel.data import convert; convert({names}, dest_format='hdf5')"
        quoted = f'"{program}"' if not set(program) & set('"$`\\!') else shlex.quote(program)
        raise Error(
            f"{path} is in a stable-worldmodel format of many files. To convert it: python -c {quoted}"
        )


def _only_dataset(folder: Path) -> Path:
    inside = sorted(path for path in (*folder.glob("*"), *folder.glob("*/*")) if path.name[0] != ".")
    found = [path for path in inside if path.suffix.lower() in _HDF5 or _is_lance(path) or _is_lerobot(path)]
    lerobot_directories = [path for path in found if _is_lerobot(path)]
    found = [path for path in found if path.parent not in lerobot_directories and not _is_episode_table(path)]
    found = found or [path for path in inside if path.suffix.lower() == ".zst"]
    if not found:
        raise Error(
            f"{folder} holds no HDF5 file, Lance table or zstd archive, and no LeRobot meta/info.json."
        )
    if len(found) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in found[:5])
        raise Error(f"{folder} holds {len(found)} datasets ({names}). Name one.")
    return found[0]


def _unpacked(archive: Path) -> Path:
    """The HDF5 file in `x.h5.zst` or `x.tar.zst`, unpacked once: a zstd stream cannot be read in parts."""
    name = f"{archive.name.split('.')[0]}-{digest(existing_file(archive, 'dataset'))[:12]}.h5"
    return cached_file("datasets", name, partial(_unpack, archive))


def _unpack(archive: Path, target: Path) -> None:
    import pyarrow as pa

    log.info("Unpacking %s into %s.", archive, target.parent)
    try:
        with pa.input_stream(str(archive), compression="zstd") as stream, target.open("wb") as file:
            if not archive.name.lower().endswith(".tar.zst"):
                shutil.copyfileobj(stream, file, 1 << 22)
                return
            with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 20) as members:
                for member in members:
                    name = Path(member.name)
                    is_hdf5 = member.isfile() and name.suffix.lower() in _HDF5 and name.name[0] != "."
                    if is_hdf5 and (contents := members.extractfile(member)):
                        shutil.copyfileobj(contents, file, 1 << 20)
                        return
    except (OSError, tarfile.TarError) as error:
        raise Error(f"Cannot unpack {archive}: {first_line(error)}") from error
    raise Error(f"{archive} holds no HDF5 file.")

"""Paths: finding inputs, and writing outputs whole or not at all."""

import os
import secrets
import stat
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, suppress
from glob import escape
from hashlib import sha256
from pathlib import Path

from wmrt.errors import Error, first_line

PathLike = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"
_DIGESTED_MIB = 1024


class BusyError(Error):
    """Another job owns an output."""


def expand(path: PathLike) -> Path:
    """`path` with `~` expanded. As in a shell, `~name` stays as it is where there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _mode(path: Path) -> int:
    """0 if nothing is there. `Path.exists` would also hide a name that is too long, or a forbidden folder."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return path.stat().st_mode
    return 0


def existing_file(path: PathLike, kind: str) -> Path:
    """`path` with `~` expanded, or an error that says which `kind` of file is missing."""
    path = expand(path)
    try:
        mode = _mode(path)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from error
    if not stat.S_ISREG(mode):
        raise Error(f"No {kind} at {path}: " + ("it is a folder." if stat.S_ISDIR(mode) else "no such file."))
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise Error(f"{path} is a Git LFS pointer, and not the {kind} itself. Run `git lfs pull` there.")
    return path


def digest(path: Path) -> str:
    """Names a file's contents. Past 1 GiB, it reads that much, spread evenly."""
    size = path.stat().st_size
    hashed, stride = sha256(str(size).encode()), max(1 << 20, size // _DIGESTED_MIB)
    with path.open("rb") as file:
        for start in range(0, size, stride):
            file.seek(start)
            hashed.update(file.read(1 << 20))
    return hashed.hexdigest()


@contextmanager
def writing(path: Path) -> Generator[None]:
    """Report the system's refusal to write `path` as a user's error."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else first_line(error)
        if isinstance(error, FileExistsError):
            reason = f"{error.filename} is a file, not a folder"
        raise Error(f"Cannot write {path}: {reason}.") from error


def _hidden(path: Path, ending: str) -> Path:
    return path.parent / f".{path.name[:48]}-{sha256(os.fsencode(path.name)).hexdigest()[:4]}.{ending}"


@contextmanager
def _temporary(path: Path) -> Generator[Path]:
    """An empty file beside `path`, which is gone when the block ends."""
    temporary = _hidden(path, f"tmp-{secrets.token_hex(4)}{path.suffix[:16]}")
    try:
        with writing(path):
            if (mode := _mode(path)) and not stat.S_ISREG(mode):
                kind = "folder" if path.is_dir() else "device"
                raise Error(f"Cannot write {path}: it is a {kind}. Name a file.")
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.touch()
            if mode:  # a private file stays private
                temporary.chmod(mode | stat.S_IRUSR | stat.S_IWUSR)
            yield temporary
    finally:
        _remove(temporary)


@contextmanager
def atomic(path: PathLike) -> Generator[Path]:
    """Yield a temporary name beside `path`, and rename it to `path` if the block succeeds."""
    path = expand(path)
    with _temporary(path) as temporary:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(path)


@contextmanager
def owned(*paths: PathLike, wait: bool = False) -> Generator[None]:
    """Be the one job that may write `paths`, and clear the temporaries that a killed owner left.

    A second job is refused, unless it is to `wait`. Ownership ends with the process, however that ends.
    """
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        for path in map(expand, paths):
            check_writable(path)
            lock = _hidden(path.resolve(), "lock")
            with writing(path):
                try:
                    stack.enter_context(FileLock(lock, timeout=-1 if wait else 0))
                except Timeout as error:
                    raise BusyError(
                        f"Another job is writing {path}. Wait, or name another output."
                    ) from error
            stack.callback(_remove, lock)
            for left in path.parent.glob(escape(_hidden(path, "tmp-").name) + "*"):
                _remove(left)
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def check_writable(path: PathLike) -> None:
    """Raise now, before long work, the error that writing `path` would."""
    with _temporary(expand(path)):
        pass


def cache_dir(kind: str) -> Path:
    """Where wmrt keeps things of one `kind` that it can make again. `WMRT_CACHE` moves it."""
    from platformdirs import user_cache_path

    return expand(os.environ.get("WMRT_CACHE") or user_cache_path("wmrt")) / kind


def read_cached(kind: str, name: str) -> bytes | None:
    """What `write_cached` kept, or None if it is missing or damaged."""
    try:
        stored = (cache_dir(kind) / name).read_bytes()
    except OSError:
        return None
    checksum, contents = stored[:32], stored[32:]
    return contents if sha256(contents).digest() == checksum else None


def write_cached(kind: str, name: str, contents: bytes) -> None:
    """A cache that cannot be written costs only time."""
    with suppress(Error), atomic(cache_dir(kind) / name) as temporary:
        temporary.write_bytes(sha256(contents).digest() + contents)


def cached(kind: str, name: str, make: Callable[[], bytes]) -> bytes:
    """`make()`, kept in the cache under `name`."""
    contents = read_cached(kind, name)
    if contents is None:
        write_cached(kind, name, contents := make())
    return contents


def cached_file(kind: str, name: str, make: Callable[[Path], None]) -> Path:
    """A large file in the cache. `make` fills an empty one when it is missing, or is not as it was made."""
    path = cache_dir(kind) / name

    def sound() -> bool:
        return path.is_file() and read_cached(kind, f"{name}.digest") == digest(path).encode()

    if not sound():
        with owned(path, wait=True):
            if not sound():  # another job may have made it meanwhile
                with atomic(path) as temporary:
                    make(temporary)
                write_cached(kind, f"{name}.digest", digest(path).encode())
    return path

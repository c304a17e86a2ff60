"""Writing a file so that it is never seen, or left, half written."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import BinaryIO


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise OSError if the path is not one that a file can be saved to."""
    target, name = os.path.realpath(path), os.fspath(path)
    if not os.path.basename(name) or (os.path.exists(target) and not os.path.isfile(target)):
        raise OSError(f"cannot save to {name}: it is a folder or a device, not a file")
    if not os.path.isdir(os.path.dirname(target)):
        raise FileNotFoundError(errno.ENOENT, "Its folder does not exist", name)
    if os.path.exists(target) and not os.access(target, os.W_OK):  # a rename would replace it regardless
        raise PermissionError(errno.EACCES, "The file is read-only", name)


@contextlib.contextmanager
def open_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Whatever happens, the path holds either what it held before or all that the block wrote."""
    check_writable(path)
    target = os.path.realpath(path)  # through a link, to the file that it names
    folder, name = os.path.split(target)
    temporary = os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if os.path.exists(target):
                os.chmod(temporary, os.stat(target).st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def write_atomically(data: bytes, path: str | os.PathLike[str]) -> None:
    with open_atomically(path) as file:
        file.write(data)

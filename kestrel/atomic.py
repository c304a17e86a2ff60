"""Writing a file so that it is never seen, or left, half written."""

import contextlib
import os


def write_atomically(data: bytes, path: str | os.PathLike[str]) -> None:
    """Whatever happens, the path holds either what it held before or all of `data`."""
    target = os.path.realpath(path)  # through a link, to the file that it names
    replacing = os.path.exists(target)
    if replacing and not os.path.isfile(target):
        raise OSError(f"cannot save to {path}: it is a folder or a device, not a file")
    folder, name = os.path.split(target)
    temporary = os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if replacing:
                os.chmod(temporary, os.stat(target).st_mode & 0o777)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)

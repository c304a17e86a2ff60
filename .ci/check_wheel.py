"""Checks that wheels are small, and hold every module and stub of this checkout and nothing else.

python .ci/check_wheel.py WHEEL...
"""

import sys
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
MOST_BYTES = 3_000_000


def faults_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    compiled = {name for name in held if name.endswith((".so", ".pyd"))}
    sources = [path for path in CHECKOUT.glob("kestrel/**/*") if path.suffix in (".py", ".pyi")]
    wanted = {path.relative_to(CHECKOUT).as_posix() for path in sources} | {"kestrel/py.typed"}
    wanted |= {name.partition(".")[0] + ".pyi" for name in compiled}
    yield from (f"it lacks {name}" for name in sorted(wanted - held))
    yield from (f"it should not hold {name}" for name in sorted(held - compiled - wanted))
    if wheel.stat().st_size > MOST_BYTES:
        yield f"it is larger than {MOST_BYTES:,} bytes"


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for wheel in map(Path, sys.argv[1:]):
        print(f"{wheel.name}: {wheel.stat().st_size:,} bytes")
        if faults := list(faults_of(wheel)):
            sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()

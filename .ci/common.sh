# shellcheck shell=bash
# Sourced by the scripts in this folder.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# copy_checkout FOLDER: the files that git does not ignore, so that a build there starts clean and leaves no trace here.
copy_checkout() {
    mkdir -p "$1"
    git -C "$checkout" ls-files -z --cached --others --exclude-standard |
        tar -C "$checkout" --null --files-from=- --ignore-failed-read -c | tar -C "$1" -x
}

# emulated_python SCRIPT HOME PACKAGES INTERPRETER QEMU...: writes a script that starts an interpreter under qemu.
# The script is that interpreter's sys.executable, so the processes that tests start are emulated too.
emulated_python() {
    local script=$1 home=$2 packages=$3 interpreter=$4
    shift 4
    cat >"$script" <<SCRIPT
#!/usr/bin/env bash
unset OPENBLAS_CORETYPE  # it may name a kernel that the emulated processor cannot run
export PYTHONHOME=${home@Q} PYTHONPATH=${packages@Q}\${PYTHONPATH:+:\$PYTHONPATH}
exec ${*@Q} -0 ${script@Q} ${interpreter@Q} "\$@"
SCRIPT
    chmod +x "$script"
}

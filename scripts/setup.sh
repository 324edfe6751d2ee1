# Sourced by the other scripts. `install ARGS...` runs pip in the project's own environment, making it first.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

install() {
    local python=${PYTHON:-python3}
    if [ ! -x .venv/bin/pip ]; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "error: Python 3.11 or newer is needed. Name one in the variable PYTHON." >&2
            exit 2
        fi
        "$python" -m venv .venv
    fi
    echo "Installing $* into .venv" >&2
    .venv/bin/pip install --quiet --disable-pip-version-check "$@"
    export PATH="$PWD/.venv/bin:$PATH"
}

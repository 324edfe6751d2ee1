#!/usr/bin/env bash
# Runs ruff, mypy and the tests. Arguments go to pytest.
source "$(dirname "$0")/setup.sh"
install -e '.[dev]'

ruff check
ruff format --check
mypy
pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal "$@"

#!/usr/bin/env bash
# Runs data2vec's tests on a CPU with the oldest software that it supports: Python 3.10 and torch 2.1, as in DTK 23.10.
# They are installed once, into $QUINTET_FLOOR (default .venv-floor). Arguments go to pytest.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
FLOOR=${QUINTET_FLOOR:-$ROOT/.venv-floor}
PYTHON=$FLOOR/bin/python

if [[ ! -f $FLOOR/installed ]]; then
    if [[ -x $PYTHON ]]; then
        echo "Finishing the install in $FLOOR." >&2
    elif command -v micromamba >/dev/null; then # its CPU build is half the size of pip's CUDA build
        micromamba create --yes --quiet --prefix "$FLOOR" --override-channels --channel conda-forge \
            python=3.10 'pytorch=2.1.*=cpu*' 'numpy<2' pip
    elif command -v python3.10 >/dev/null; then
        python3.10 -m venv "$FLOOR"
    else
        echo "error: this needs micromamba or python3.10 on the PATH." >&2
        exit 2
    fi
    "$PYTHON" -m pip install --quiet 'torch==2.1.*' 'numpy<2' pytest pyyaml safetensors pillow tensorboard tqdm
    touch "$FLOOR/installed"
fi

source "$ROOT/scripts/checkout.sh"
cd "$ROOT"
"$PYTHON" -c 'import platform, torch; print("Python", platform.python_version(), "and torch", torch.__version__)'
exec "$PYTHON" -m pytest -q -rs tests/data2vec "$@"

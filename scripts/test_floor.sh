#!/usr/bin/env bash
# Runs data2vec's tests on a CPU with the Python and the torch of a DTK. Arguments go to pytest.
#
#   bash scripts/test_floor.sh              DTK 23.04, the oldest that is supported: Python 3.9 and torch 1.13.1
#   DTK=23.10 bash scripts/test_floor.sh    Python 3.10 and torch 2.1
#   bash scripts/test_floor.sh install      only installs them
#
# They are installed once, into $QUINTET_FLOOR (default .venv-floor-$DTK). Checkpoints are exchanged with the torch of
# $PYTHON, or else of .venv; without either, that test skips.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
DTK=${DTK:-23.04}
case $DTK in
23.04) python=3.9 torch=1.13.1 torchvision=0.14.1 mkl='mkl=2022.2.1=h84fe81f_16997' ;; # the next build is a slow bzip2 file
23.10) python=3.10 torch=2.1.2 torchvision=0.16.2 mkl=mkl ;;
*)
    echo "error: DTK is $DTK, but must be 23.04 or 23.10." >&2
    exit 2
    ;;
esac
FLOOR=${QUINTET_FLOOR:-$ROOT/.venv-floor-$DTK}
export QUINTET_NEWER_PYTHON=${PYTHON:-$ROOT/.venv/bin/python}
PYTHON=$FLOOR/bin/python

if [[ ! -f $FLOOR/installed ]]; then
    if [[ -x $PYTHON ]]; then
        echo "Finishing the install in $FLOOR." >&2
    elif command -v micromamba >/dev/null; then # its CPU build is half the size of pip's CUDA build
        micromamba create --yes --quiet --no-pyc --prefix "$FLOOR" --override-channels --channel conda-forge \
            "python=$python" "pytorch=$torch=cpu*" "$mkl" 'numpy<2' pip
    elif command -v "python$python" >/dev/null; then
        "python$python" -m venv "$FLOOR"
    else
        echo "error: this needs micromamba or python$python on the PATH." >&2
        exit 2
    fi
    pip=("$PYTHON" -m pip install --quiet --no-compile)
    "${pip[@]}" "torch==$torch.*" 'numpy<2' 'pytest<10' pyyaml safetensors pillow tensorboard six tqdm 'pyarrow<22' requests
    "${pip[@]}" --no-deps 'timm>=1.0.15,<1.1' "torchvision==$torchvision" # to test the export; they would replace torch
    touch "$FLOOR/installed"
fi
[[ ${1:-} != install ]] || exit 0

source "$ROOT/scripts/checkout.sh"
cd "$ROOT"
"$PYTHON" -c 'import platform, torch; print("Python", platform.python_version(), "and torch", torch.__version__)'
exec "$PYTHON" -m pytest -q -rs tests/data2vec "$@"

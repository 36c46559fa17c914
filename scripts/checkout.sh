# Sourced by the launch scripts, with ROOT set to the checkout. It makes the packages importable without an install,
# and sets PYTHON: the caller's choice, else the active environment's, else the checkout's .venv, else python3.
export PYTHONPATH="$ROOT:$ROOT/kernels${PYTHONPATH:+:$PYTHONPATH}"
if [[ -z ${PYTHON:-} ]]; then
    PYTHON=python3
    if [[ -z ${VIRTUAL_ENV:-}${CONDA_PREFIX:-} && -x $ROOT/.venv/bin/python ]]; then PYTHON=$ROOT/.venv/bin/python; fi
fi

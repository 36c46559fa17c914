# Sourced by demo.sh and test.sh, with ROOT set to the checkout and EXTRAS to "" or "[dev]".
# It builds .venv on first use and whenever pyproject.toml changes. QUINTET_NO_VENV=1 uses the active environment.
if [[ -z ${QUINTET_NO_VENV:-} ]]; then
    stamp="$ROOT/.venv/installed$EXTRAS"
    if ! cmp -s "$ROOT/pyproject.toml" "$stamp"; then
        [[ -x $ROOT/.venv/bin/python ]] || "${PYTHON:-python3}" -m venv "$ROOT/.venv"
        pip=("$ROOT/.venv/bin/python" -m pip --quiet)
        "${pip[@]}" install "${QUINTET_TORCH:-torch==2.13.0}"
        # A CPU build of torch brings no Triton. The tests then get the one that the tiles were chosen on.
        [[ -z $EXTRAS ]] || "${pip[@]}" show triton &>/dev/null || "${pip[@]}" install triton==3.6.0
        "${pip[@]}" install --editable "$ROOT$EXTRAS"
        cp "$ROOT/pyproject.toml" "$stamp"
    fi
    export VIRTUAL_ENV="$ROOT/.venv" PATH="$ROOT/.venv/bin:$PATH" PYTHON="$ROOT/.venv/bin/python"
fi
PYTHON=${PYTHON:-python3}
source "$ROOT/scripts/checkout.sh"

#!/usr/bin/env bash
# bash scripts/demo.sh [NAME] [FOLDER]: trains a tiny model of one trainer, from its own data to something to look at.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
NAME=${1:-korean_llm}
if [[ ! -f $ROOT/scripts/demos/$NAME.sh ]]; then
    echo "error: there is no demo $NAME. Use korean_llm, muse_sft, modelw, speech_llm or data2vec." >&2
    exit 2
fi
EXTRAS=""
source "$ROOT/scripts/venv.sh"
mkdir -p "${2:-demo_out/$NAME}"
OUT=$(cd "${2:-demo_out/$NAME}" && pwd)
source "$ROOT/scripts/demos/$NAME.sh"

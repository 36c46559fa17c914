#!/usr/bin/env bash
# bash scripts/prove_gpu.sh OUT [PART...] [--text KOREAN_TEXT...] [--wheels FOLDER]
# Checks and times Quintet on this GPU, within nine minutes and without a network, and writes OUT/report.md.
# OUT/proof.tar.gz holds that report and all other results.
# It uses the active environment. Run it again to go on with the parts that found no time.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$ROOT/scripts/checkout.sh"
export HF_HUB_OFFLINE=1 USE_HUB_KERNELS=0 # with PyPI's `kernels` installed, transformers would fetch some
exec "$PYTHON" -m scripts.prove "$@"

#!/usr/bin/env bash
# bash scripts/train_speech.sh single|multi|pretrained [flags of speech_llm.train, which win over those below]
#   single       one GPU, from Qwen2's weights
#   multi        NUM_GPUS (default: all) of this machine, from Qwen2's weights
#   pretrained   the same, from CosyVoice2's llm.pt
# PRETRAINED_DIR is the CosyVoice2-0.5B release. Run it again to go on with an unfinished run.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$ROOT/scripts/checkout.sh"

MODE=${1:-}
PRETRAINED_DIR=${PRETRAINED_DIR:-pretrained_models/CosyVoice2-0.5B}
flags=(
    --model llm
    --config config
    --train_data data/train.list
    --cv_data data/cv.list
    --qwen_pretrain_path "$PRETRAINED_DIR/CosyVoice-BlankEN"
    --model_dir checkpoints/llm
    --num_workers 4
)
case $MODE in
    single) NUM_GPUS=1 ;;
    multi) ;;
    pretrained) flags+=(--pretrained_model "$PRETRAINED_DIR/llm.pt") ;;
    *)
        echo "usage: bash scripts/train_speech.sh single|multi|pretrained [flags of speech_llm.train]" >&2
        exit 2
        ;;
esac
shift
NUM_GPUS=${NUM_GPUS:-$("$PYTHON" -c 'import torch; print(max(1, torch.cuda.device_count()))')}

# exec: a signal to this script must reach the trainer, which saves before it ends.
if [[ $NUM_GPUS == 1 ]]; then exec "$PYTHON" -m speech_llm.train "${flags[@]}" "$@"; fi
exec "$PYTHON" -m common.workers --nproc_per_node "$NUM_GPUS" -m speech_llm.train "${flags[@]}" "$@"

#!/usr/bin/env bash
# bash scripts/train_speech.sh single|multi|pretrained [flags of speech_llm.train, which win over those below]
#   single       one GPU
#   multi        NUM_GPUS (default: all) of this machine
#   pretrained   the same, and it is an error if CosyVoice2's llm.pt is missing
# PRETRAINED_DIR is the CosyVoice2-0.5B release: a new run starts from its llm.pt, or else from its Qwen2's weights.
# The config is ./config.yaml, or else the preset of that name. Run it again to go on with an unfinished run.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$ROOT/scripts/checkout.sh"

MODE=${1:-}
PRETRAINED_DIR=${PRETRAINED_DIR:-pretrained_models/CosyVoice2-0.5B}
CV_DATA=data/val.list
if [[ ! -f $CV_DATA && -f data/cv.list ]]; then CV_DATA=data/cv.list; fi  # as speech_llm.prepare names it
flags=(
    --model llm
    --config config.yaml
    --train_data data/train.list
    --cv_data "$CV_DATA"
    --qwen_pretrain_path "$PRETRAINED_DIR/CosyVoice-BlankEN"
    --model_dir checkpoints/llm
)
case $MODE in
    single)
        NUM_GPUS=1
        flags+=(--num_workers 4)
        ;;
    multi | pretrained) flags+=(--num_workers 24) ;;
    *)
        echo "usage: bash scripts/train_speech.sh single|multi|pretrained [flags of speech_llm.train]" >&2
        exit 2
        ;;
esac
shift
if [[ $MODE == pretrained || -f $PRETRAINED_DIR/llm.pt ]]; then
    flags+=(--pretrained_model "$PRETRAINED_DIR/llm.pt")
elif [[ ! " $*" =~ \ --pretrained[_-]model ]]; then
    echo "$PRETRAINED_DIR/llm.pt does not exist, so a new run starts from Qwen2's weights." >&2
fi
NUM_GPUS=${NUM_GPUS:-$("$PYTHON" -c 'import torch; print(max(1, torch.cuda.device_count()))')}

# exec: a signal to this script must reach the trainer, which saves before it ends.
if [[ $NUM_GPUS == 1 ]]; then exec "$PYTHON" -m speech_llm.train "${flags[@]}" "$@"; fi
exec "$PYTHON" -m common.workers --nproc_per_node "$NUM_GPUS" -m speech_llm.train "${flags[@]}" "$@"

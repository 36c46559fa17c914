#!/usr/bin/env bash
# Pretrains the 2.39B Korean model on this node's GPUs. Paths are relative to where you run it.
# Extra arguments go to korean_llm.pretrain and win: `bash scripts/launch_korean_3b.sh --max_steps 50`.
# Run it again to go on after a stop. For several nodes set NNODES, NODE_RANK and MASTER_ADDR.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$ROOT/scripts/checkout.sh"

existing_or() { if [[ -f $1 ]]; then echo "$1"; else echo "$2"; fi; }
RUN_NAME=${RUN_NAME:-korean_3b_fp8_run1}
CONFIG=${CONFIG:-$(existing_or configs/3b_pretrain.yaml 3b_pretrain)}
TRAIN_DATA=${TRAIN_DATA:-$(existing_or data/merged_3b_train.bin data/korean_train.bin)}
VAL_DATA=${VAL_DATA:-$(existing_or data/merged_3b_val.bin data/korean_val.bin)}
CKPT_DIR=${CKPT_DIR:-checkpoints/$RUN_NAME}
mkdir -p "$CKPT_DIR"

# A signal to the whole process group must not end this shell before the workers have saved.
trap : TERM HUP INT USR1
"$PYTHON" -m common.workers --nproc_per_node "${NPROC:-8}" --master_port "${MASTER_PORT:-29502}" \
    -m korean_llm.pretrain \
    --config "$CONFIG" \
    --train_data "$TRAIN_DATA" \
    --val_data "$VAL_DATA" \
    --checkpoint_dir "$CKPT_DIR" \
    --max_steps "${MAX_STEPS:-57000}" \
    --batch_size "${BATCH_SIZE:-4}" \
    --grad_accum "${GRAD_ACCUM:-8}" \
    --lr "${LR:-1.5e-4}" \
    --warmup_steps "${WARMUP_STEPS:-2000}" \
    --seed "${SEED:-42}" \
    "$@" 2>&1 | (trap '' TERM HUP INT USR1 && exec tee -p -a "$CKPT_DIR/console.log")

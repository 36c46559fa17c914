#!/usr/bin/env bash
# Fine-tunes Muse. Run it once on each node; run it again to go on with an unfinished run.
# Arguments go to muse_sft.train and win over those below: bash scripts/train_muse.sh --model M --dataset F
# The nodes come from Arnold's variables, or from NPROC_PER_NODE, NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT.
# With neither, it uses every GPU of this machine.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$ROOT/scripts/checkout.sh"

if [[ -z ${NPROC_PER_NODE:-}${ARNOLD_WORKER_GPU:-} ]]; then
    NPROC_PER_NODE=$("$PYTHON" -c 'import torch; print(max(1, torch.cuda.device_count()))')
    export NPROC_PER_NODE
fi

export NCCL_DEBUG=${NCCL_DEBUG:-WARN}
OUTPUT_DIR=${OUTPUT_DIR:-Muse_0.6b_main_5e-4}
previous=
for word in "$@"; do # the node's log belongs in the output folder, wherever the arguments put that
    if [[ $previous == --output[_-]dir ]]; then OUTPUT_DIR=$word; fi
    if [[ $word == --output[_-]dir=* ]]; then OUTPUT_DIR=${word#*=}; fi
    previous=$word
done
OUTPUT_DIR=${OUTPUT_DIR/#\~\//$HOME/}
if [[ " $* " != *" --dry"[_-]"run"* && " $* " != *" --help "* ]]; then
    mkdir -p -- "$OUTPUT_DIR"
    # tee ignores the signals that stop a run, so that the last save is logged too.
    exec > >(trap '' TERM HUP INT USR1; exec tee -a -- "$OUTPUT_DIR/train_node_${NODE_RANK:-${ARNOLD_ID:-0}}.log") 2>&1
fi

# exec: a signal to this script must reach the trainer, which saves before it ends.
exec "$PYTHON" -m muse_sft.train \
    --model qwen3-0.6B-music \
    --train_type full \
    --model_type qwen3 \
    --dataset train/train_demo.jsonl \
    --val_dataset train/val.jsonl \
    --num_train_epochs 20 \
    --learning_rate 5e-4 \
    --per_device_train_batch_size 1 \
    --gradient_accumulation_steps 8 \
    --save_steps -1 \
    --save_strategy epoch \
    --eval_strategy epoch \
    --save_total_limit 200 \
    --save_only_model true \
    --logging_steps 1 \
    --max_length 15000 \
    --output_dir "$OUTPUT_DIR" \
    --warmup_ratio 0.05 \
    --dataloader_num_workers 32 \
    --dataset_num_proc 8 \
    --deepspeed zero3 \
    --report_to tensorboard \
    "$@"

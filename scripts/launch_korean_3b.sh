#!/usr/bin/env bash
# Pretrains the 2.39B Korean model on this node's GPUs. Paths are relative to where you run it.
# Extra arguments go to korean_llm.pretrain and win: `bash scripts/launch_korean_3b.sh --max_steps 50`.
# Run it again to go on after a stop. For several nodes set NNODES, NODE_RANK and MASTER_ADDR.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$ROOT/scripts/checkout.sh"

existing_or() { if [[ -f $1 ]]; then echo "$1"; else echo "$2"; fi; }
RUN_NAME=${RUN_NAME:-korean_3b_fp8_run1}

# The recipe's numbers go with the recipe's config. With a config of your own, only the variables that you set win over it.
if [[ -z ${CONFIG:-} && " $* " != *" --config"[\ =]* ]]; then
    : "${MAX_STEPS:=57000}" "${BATCH_SIZE:=4}" "${GRAD_ACCUM:=8}" "${LR:=1.5e-4}" "${WARMUP_STEPS:=2000}" "${SEED:=42}"
fi
CONFIG=${CONFIG:-$(existing_or configs/3b_pretrain.yaml 3b_pretrain)}
TRAIN_DATA=${TRAIN_DATA:-$(existing_or data/merged_3b_train.bin data/korean_train.bin)}
VAL_DATA=${VAL_DATA:-$(existing_or data/merged_3b_val.bin data/korean_val.bin)}
CKPT_DIR=${CKPT_DIR:-checkpoints/$RUN_NAME}
mkdir -p "$CKPT_DIR"

# The original's tuning for one node of 8 B200s. A variable that is already set wins.
# While gradients or weights are exchanged, our FP8 matmuls leave NCCL_MAX_NCHANNELS multiprocessors free.
export NCCL_ALGO=${NCCL_ALGO-Ring} NCCL_PROTO=${NCCL_PROTO-Simple} NCCL_BUFFSIZE=${NCCL_BUFFSIZE-67108864}
export NCCL_MIN_NCHANNELS=${NCCL_MIN_NCHANNELS-16} NCCL_MAX_NCHANNELS=${NCCL_MAX_NCHANNELS-16}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-4}
export MKL_NUM_THREADS=${MKL_NUM_THREADS:-$OMP_NUM_THREADS}
if [[ ${NNODES:-${ARNOLD_WORKER_NUM:-1}} == 1 ]]; then # between nodes, InfiniBand is wanted
    export NCCL_IB_DISABLE=${NCCL_IB_DISABLE-1}
fi

# A signal to the whole process group must not end this shell before the workers have saved.
trap : TERM HUP INT USR1
"$PYTHON" -m common.workers --nproc_per_node "${NPROC:-8}" --master_port "${MASTER_PORT:-29502}" \
    -m korean_llm.pretrain \
    --config "$CONFIG" \
    --train_data "$TRAIN_DATA" \
    --val_data "$VAL_DATA" \
    --checkpoint_dir "$CKPT_DIR" \
    ${MAX_STEPS:+--max_steps "$MAX_STEPS"} \
    ${BATCH_SIZE:+--batch_size "$BATCH_SIZE"} \
    ${GRAD_ACCUM:+--grad_accum "$GRAD_ACCUM"} \
    ${LR:+--lr "$LR"} \
    ${WARMUP_STEPS:+--warmup_steps "$WARMUP_STEPS"} \
    ${SEED:+--seed "$SEED"} \
    "$@" 2>&1 | (trap '' TERM HUP INT USR1 && exec tee -p -a "$CKPT_DIR/console.log")

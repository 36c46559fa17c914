#!/usr/bin/env bash
# bash scripts/train_lambda.sh [SIZE] [BATCH] [STEPS] [more flags]: trains modelw on all GPUs of this machine, or its CPU.
# It reads DATA_DIR, CHECKPOINT_DIR, CACHE_DIR and WANDB_PROJECT; NUM_GPUS sets the number of processes.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$ROOT/scripts/checkout.sh"

# MODEL-W's script keeps both folders in the home of Lambda's user. They count if nothing else names or holds the data.
if [[ -z ${DATA_DIR:-} && ! -d data/lakh_midi && ! " $*" =~ \ --(data[_-]dir|config) ]]; then
    for home in "${HOME:-}" ~ubuntu; do
        if [[ -d $home/data/lakh_midi ]]; then
            DATA_DIR=$home/data/lakh_midi
            CHECKPOINT_DIR=${CHECKPOINT_DIR:-$home/checkpoints}
            break
        fi
    done
fi

flags=()
for name in model_size batch_size max_steps; do
    if [[ $# -eq 0 || $1 == -* ]]; then break; fi
    if [[ -n $1 ]]; then flags+=("--$name=$1"); fi
    shift
done
flags+=(${DATA_DIR:+"--data_dir=$DATA_DIR"} ${CHECKPOINT_DIR:+"--checkpoint_dir=$CHECKPOINT_DIR"})
flags+=(${CACHE_DIR:+"--cache_dir=$CACHE_DIR"} ${WANDB_PROJECT:+"--wandb_project=$WANDB_PROJECT"})

# torch's count honours CUDA_VISIBLE_DEVICES, which nvidia-smi's does not.
gpus=${NUM_GPUS:-$("$PYTHON" -c 'import torch; print(torch.cuda.device_count())')}
if [[ ! $gpus =~ ^[0-9]+$ ]]; then
    echo "error: NUM_GPUS is '$gpus', but must be a whole number." >&2
    exit 2
fi
launcher=()
if ((10#$gpus > 1)); then launcher=(-m common.workers --nproc_per_node "$gpus"); fi
exec "$PYTHON" ${launcher[@]+"${launcher[@]}"} -m modelw.trainer ${flags[@]+"${flags[@]}"} "$@"

#!/usr/bin/env bash
# bash scripts/test_install.sh wheel|git|floor
# Installs Quintet in a fresh environment outside the checkout, and runs each original's launch command at a tiny size.
#   wheel   a wheel built here, beside PyPI's `kernels` package
#   git     pip install git+file://..., which takes what is committed
#   floor   the wheel, with the oldest libraries that pyproject.toml allows; QUINTET_TORCH chooses torch
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
MODE=${1:-wheel}
WORK=$(mktemp -d)
trap 'rm -rf "$WORK"' EXIT
cd "$WORK"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
"${PYTHON:-python3}" -m venv venv
export PATH=$WORK/venv/bin:$PATH OMP_NUM_THREADS=1

install() { python -m pip install --quiet --no-compile "${QUINTET_TORCH:-torch==2.13.0}" "$@"; }
build() { python -m pip wheel --quiet --no-deps --wheel-dir dist "$ROOT"; }
case $MODE in
wheel) build && install dist/*.whl kernels ;;
git) install "git+file://$ROOT" ;;
floor) build && install dist/*.whl $(sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\([0-9.]*\).*/\1==\2/p' "$ROOT/pyproject.toml" | grep -v ^torch) ;;
*) echo "usage: bash scripts/test_install.sh wheel|git|floor" >&2 && exit 2 ;;
esac

data() { python "$ROOT/scripts/demos/$1_data.py" "${@:2}"; }
two_ranks() { torchrun --standalone --local_addr 127.0.0.1 --nproc_per_node=2 -m "$@"; }

korean_llm() {
    python -m korean_llm.tokenizer --input "$ROOT/scripts/demos/korean_llm.txt" --vocab_size 520
    python -m korean_llm.prepare --input "$ROOT/scripts/demos/korean_llm.txt" --output data/korean_train.bin --val_split 0.3
    two_ranks korean_llm.pretrain --config tiny --train_data data/korean_train.bin --val_data data/korean_val.bin \
        --checkpoint_dir run --log_file run/train.log --max_steps 3 --batch_size 2 --grad_accum 2 --lr 1.5e-4 \
        --warmup_steps 2000 --seed 42 --use_fp8
    quintet korean_llm export --checkpoint run --output llama
    quintet plot run
}

muse_sft() {
    local case=$ROOT/tests/reference/muse_sft
    NPROC_PER_NODE=2 python -m muse_sft.train --model "$case/model" --train_type full --model_type qwen3 \
        --dataset "$case/train.jsonl" --val_dataset "$case/val.jsonl" --num_train_epochs 3 --learning_rate 5e-4 \
        --per_device_train_batch_size 1 --gradient_accumulation_steps 8 --save_steps -1 --save_strategy epoch \
        --eval_strategy epoch --save_total_limit 200 --save_only_model true --logging_steps 1 --max_length 15000 \
        --output_dir run --warmup_ratio 0.05 --dataloader_num_workers 32 --dataset_num_proc 2 --deepspeed zero3 \
        --report_to tensorboard
}

modelw() {
    data modelw songs
    two_ranks modelw.trainer --data_dir=songs --model_size=cpu --batch_size=2 --max_steps=3 --checkpoint_dir=run
}

speech_llm() {
    data speech_llm --output_dir . --utterances 21
    echo corpus >data.list
    two_ranks speech_llm.train --train_engine torch_ddp --model llm --config tiny --train_data data.list \
        --cv_data data.list --qwen_pretrain_path qwen --model_dir run --num_workers 1 --prefetch 100 --pin_memory \
        --use_amp --max_epoch 1
}

data2vec() {
    data data2vec --out images --count 4
    python -m data2vec.train -m task.data=images task.local_cache_path=cache \
        distributed_training.distributed_init_method=tcp://127.0.0.1:34566 distributed_training.distributed_world_size=1 \
        --config-dir examples/data2vec/config/v2 --config-name base_images_only_task +task.input_size=64 \
        +model.embed_dim=48 model.modalities.image.decoder.decoder_dim=48 model.clone_batch=2 dataset.num_workers=0 \
        optimization.max_update=3
}

trap 'tail -n 40 "$WORK/log" >&2' ERR
for name in korean_llm muse_sft modelw speech_llm data2vec; do
    mkdir "$WORK/$name" && cd "$WORK/$name"
    ($name) >"$WORK/log" 2>&1
    last=$(find . -name metrics.jsonl -exec grep -h '"loss": [0-9]' {} + | tail -n 1)
    echo "$name: $(cut -d, -f1,2 <<<"${last:?no step was recorded}")}"
done

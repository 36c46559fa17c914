#!/usr/bin/env bash
# bash scripts/demos/speech_llm_curve.sh TAKE [MINUTES:EPOCHS ...]: word errors against minutes of speech.
# TAKE is the folder of a finished `scripts/demo.sh speech_llm`. Each point trains the demo's model on a part of its corpus.
set -euo pipefail
TAKE=$(cd "$1" && pwd)
POINTS=${*:2}
PYTHON=${PYTHON:-python}

for point in ${POINTS:-10:14 20:12}; do
    minutes=${point%:*}
    folder=$TAKE/curve/$minutes
    "$PYTHON" -m scripts.demos.speech_llm_digits --output_dir "$TAKE/digits" --minutes "$minutes" \
        --list "$folder/train.list"
    "$PYTHON" -m speech_llm.train --config mimi_voices --model_size tiny --model_dir "$folder/run" --comet_disabled \
        --train_data "$folder/train.list" --cv_data "$TAKE/lists/cv.list" \
        --qwen_pretrain_path "$TAKE/digits/tokenizer" --max_epoch "${point#*:}" \
        --lr 2e-3 --warmup_steps 40 --max_frames_in_batch 2400 >&2
    "$PYTHON" -m speech_llm.export --checkpoint "$folder/run" --output "$folder/export" --average 3 --overwrite >&2
    printf '%s minutes: ' "$minutes"
    "$PYTHON" -m speech_llm.evaluate --checkpoint "$folder/export" --data "$TAKE/digits/unseen" --wer --greedy \
        --floor false
done

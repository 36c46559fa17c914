#!/usr/bin/env bash
# Goes on from the folder of scripts/korean_recipe.sh: replay against forgetting, and preferences against loops.
#   bash scripts/korean_post_training.sh RECIPE_FOLDER OUT
# The learning rates are for the recipe's size `cpu`. Run it again to go on after a stop.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$ROOT/scripts/checkout.sh"
RECIPE=${1:-} OUT=${2:-}
if [[ -z $OUT || ! -f $RECIPE/chat/args.json ]]; then
    echo "error: usage: bash scripts/korean_post_training.sh RECIPE_FOLDER OUT, after scripts/korean_recipe.sh" >&2
    exit 2
fi
data=$RECIPE/data
mkdir -p "$OUT"

recorded() { "$PYTHON" -c 'import json, sys; print(json.load(open(sys.argv[1]))[sys.argv[2]])' "$RECIPE/chat/args.json" "$1"; }
common=(--per_device_train_batch_size "$(recorded per_device_train_batch_size)" --gradient_accumulation_steps 1
    --add_version false --logging_steps 20 --report_to none)

echo "== 1. The recipe's fine-tuning again, with 30% of pretraining text. More steps show it as many chats"
"$PYTHON" -m muse_sft.train --model "$RECIPE/annealed" --dataset "$data/chats.jsonl" --val_dataset "$data/prompts.jsonl" \
    --pretrain_data "$data/articles.bin" --pretrain_mix_ratio 0.3 --max_steps "$(($(recorded max_steps) * 10 / 7))" \
    --learning_rate "$(recorded learning_rate)" "${common[@]}" --output_dir "$OUT/replay"

echo "== 2. Pairs: where the chat model loops on a training prompt, its reply is rejected"
if [[ ! -f $OUT/pairs.jsonl ]]; then
    "$PYTHON" -m korean_llm.score --models "$RECIPE/chat" --prompts "$data/chats.jsonl" --reply_tokens 64 \
        --score_batch_size 64 >"$OUT/replies.json"
    "$PYTHON" -m scripts.looping_pairs --chats "$data/chats.jsonl" --scores "$OUT/replies.json" --output "$OUT/pairs.jsonl"
fi

echo "== 3. One epoch of each method. ORPO has the Korean original's beta"
pairs=(--model "$RECIPE/chat" --dataset "$OUT/pairs.jsonl" --num_train_epochs 1 "${common[@]}")
"$PYTHON" -m muse_sft.rlhf --rlhf_type dpo --learning_rate 5e-5 "${pairs[@]}" --output_dir "$OUT/dpo"
"$PYTHON" -m muse_sft.rlhf --rlhf_type orpo --beta 0.25 --learning_rate 2e-4 "${pairs[@]}" --output_dir "$OUT/orpo"

echo "== 4. The scorecard, on held-out articles"
"$PYTHON" -m korean_llm.score --models "$RECIPE"/{annealed,chat} "$OUT"/{replay,dpo,orpo} --text "$data/held_out.jsonl" \
    --prompts "$data/prompts.jsonl" --reply_tokens 96 --plot "$OUT/scores.png" >"$OUT/scores.json"

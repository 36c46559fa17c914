#!/usr/bin/env bash
# From a corpus of articles to a GGUF chat model, with a scorecard after each stage: docs/korean_recipe.md.
#   bash scripts/korean_recipe.sh SIZE OUT ARTICLES [HELD_OUT_ARTICLES]
# SIZE is toy (seconds), cpu (20 CPU minutes) or gpu (8 GPUs). Articles are records with a `title` and a `text`.
# Run it again to go on after a stop.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$ROOT/scripts/checkout.sh"
SIZE=${1:-} OUT=${2:-} ARTICLES=${3:-} HELD_OUT=${4:-}

launch=("$PYTHON")
case "$SIZE:${ARTICLES:+given}" in
toy:given)
    pieces=600 base_steps=30 anneal_steps=10 chat_steps=60 reply_tokens=16
    model=(--config tiny_fast --n_layers 2 --batch_size 4 --max_seq_len 128)
    chat=(--learning_rate 3e-3 --per_device_train_batch_size 4)
    ;;
cpu:given)
    pieces=8000 base_steps=1400 anneal_steps=500 chat_steps=300 reply_tokens=96
    model=(--config tiny_fast --batch_size 8 --max_seq_len 256 --lr 4e-3)
    chat=(--learning_rate 5e-4 --per_device_train_batch_size 16)
    ;;
gpu:given) # 2.39B parameters on 60B tokens
    pieces=64000 base_steps=51000 anneal_steps=6000 chat_steps=2000 reply_tokens=256
    model=(--config 3b_pretrain --val_tokens 2e6)
    chat=(--learning_rate 2e-5 --per_device_train_batch_size 32)
    launch=("$PYTHON" -m common.workers --nproc_per_node "${NPROC:-8}")
    ;;
*)
    echo "error: usage: bash scripts/korean_recipe.sh toy|cpu|gpu OUT ARTICLES [HELD_OUT_ARTICLES]" >&2
    exit 2
    ;;
esac
data=$OUT/data

# Each stage is scored on held-out articles: their text, questions about them, and prompts that name their titles.
score() {
    local stage=$1
    shift
    "${launch[@]}" -m korean_llm.score --models "$@" --text "$data/held_out.jsonl" --tasks "$data/next_sentence.jsonl" \
        --prompts "$data/prompts.jsonl" --reply_tokens "$reply_tokens" --plot "$OUT/scores.png" >"$OUT/scores_$stage.json"
}

echo "== 1. Hold articles out, and make chats, questions and prompts"
"$PYTHON" -m scripts.korean_articles --articles "$ARTICLES" ${HELD_OUT:+--held_out "$HELD_OUT"} --output_dir "$data"

echo "== 2. A tokenizer, and token files"
[[ -f $OUT/tokenizer/tokenizer.vocab ]] ||
    "$PYTHON" -m korean_llm.tokenizer --input "$data/articles.jsonl" --vocab_size "$pieces" --output_dir "$OUT/tokenizer"
for name in articles leads held_out; do
    "$PYTHON" -m korean_llm.prepare --input "$data/$name.jsonl" --tokenizer "$OUT/tokenizer" --output "$data/$name.bin" --val_split 0
done

echo "== 3. Pretraining, at a constant lr after the warm-up"
"${launch[@]}" -m korean_llm.pretrain "${model[@]}" --checkpoint_dir "$OUT/base" \
    --train_data "$data/articles.bin" --val_data "$data/held_out.bin" \
    --lr_schedule wsd --decay_steps 0 --max_steps "$base_steps"
score base "$OUT/base"

echo "== 4. The anneal: the lr falls to 0, with more of the articles' first paragraphs"
"${launch[@]}" -m korean_llm.pretrain "${model[@]}" --checkpoint_dir "$OUT/annealed" --resume "$OUT/base" \
    --train_data "$data/articles.bin:0.85" "$data/leads.bin:0.15" --val_data "$data/held_out.bin" \
    --lr_schedule wsd --decay_steps "$anneal_steps" --max_steps "$((base_steps + anneal_steps))"
score annealed "$OUT/base" "$OUT/annealed"

echo "== 5. Fine-tuning for chat"
"${launch[@]}" -m muse_sft.train --model "$OUT/annealed" --dataset "$data/chats.jsonl" --val_dataset "$data/prompts.jsonl" \
    "${chat[@]}" --gradient_accumulation_steps 1 --max_steps "$chat_steps" --output_dir "$OUT/chat" --add_version false
score chat "$OUT/base" "$OUT/annealed" "$OUT/chat"

echo "== 6. The folder to hand on, with a GGUF file and a Modelfile"
"$PYTHON" -m muse_sft.export --model "$OUT/chat" --output_dir "$OUT/final" --gguf q8_0 --overwrite

# Sourced by muse_sft.sh. A tiny Qwen3 gets audio tokens, learns made-up codes, and sings two requests.
"$PYTHON" -m scripts.demos.muse_sft_data "$TAKE"
"$PYTHON" -m muse_sft.add_tokens --model "$TAKE/stock" --output_dir "$TAKE/music" --codebook_size 32
"$PYTHON" -m muse_sft.inspect --model "$TAKE/music" --dataset "$TAKE/train.jsonl" --color --limit 1
"$PYTHON" -m muse_sft.train --model "$TAKE/music" --dataset "$TAKE/train.jsonl" --val_dataset "$TAKE/val.jsonl" \
    --output_dir "$TAKE/runs" --num_train_epochs 12 --learning_rate 4e-3 --warmup_ratio 0.05 \
    --per_device_train_batch_size 8 --gradient_accumulation_steps 1 --logging_steps 50 --save_steps 200
"$PYTHON" -m muse_sft.generate --ckpt_dir "$TAKE/runs" --input_path "$TAKE/requests.jsonl" --output_dir "$TAKE" \
    --repetition_penalty 1 --max_new_tokens 32 --log_path "$TAKE/error.log"
"$PYTHON" -m muse_sft.codes --input_path "$TAKE/generate_multi_runs.jsonl" --output_dir "$TAKE/codes"

printf '\nThe codes of each section should climb, fall or stay, as its request says:\n'
"$PYTHON" - "$TAKE/generate_multi_runs.jsonl" <<'PYTHON'
import json
import sys

from muse_sft.data.music import codes_in

for line in open(sys.argv[1], encoding="utf-8"):
    messages = [message["content"] for message in json.loads(line)["messages"]]
    for request, reply in zip(messages[::2], messages[1::2]):
        print(f"  {request:26}", *codes_in(reply))
PYTHON
echo "The codec's files are in $TAKE/codes, and the loss curves in $TAKE/runs/v0-*/images."

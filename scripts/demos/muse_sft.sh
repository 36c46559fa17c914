# Sourced by demo.sh. Synthesised songs -> Mimi's codes -> a tiny Qwen3 -> wavs, whose style is measured.
export PYTHONPATH="$ROOT:$ROOT/kernels${PYTHONPATH:+:$PYTHONPATH}"
TAKE=$(mktemp -d "$OUT/take-XXXX") # each run of the demo has a folder of its own

make_rows() {
    [[ -n ${QUINTET_NO_VENV:-} ]] || "$PYTHON" -m pip --quiet install --editable "$ROOT[sound]" || return
    "$PYTHON" -m scripts.demos.muse_sft_music write "$TAKE" || return
    "$PYTHON" -m muse_sft.prepare --data "$TAKE/songs" --output_dir "$TAKE/rows" --val_share 0.05
}

if ! make_rows; then
    echo "For the reason above this demo can make no sound here. It goes on with made-up codes, and ends with codes."
    TAKE=$TAKE/without-sound
    source "$ROOT/scripts/demos/muse_sft_tokens.sh"
    exit
fi

"$PYTHON" -m muse_sft.add_tokens --model "$TAKE/stock" --output_dir "$TAKE/music"
"$PYTHON" -m muse_sft.train --model "$TAKE/music" --output_dir "$TAKE/runs" \
    --dataset "$TAKE/rows/train.jsonl" --val_dataset "$TAKE/rows/val.jsonl" \
    --num_train_epochs 16 --learning_rate 5e-3 --warmup_ratio 0.05 --gradient_checkpointing false \
    --per_device_train_batch_size 2 --gradient_accumulation_steps 1 --logging_steps 100 --save_steps 0.25

echo "The model sings lyrics that were not in training. These shares of the wavs are as their requests ask:"
"$PYTHON" -m muse_sft.generate --ckpt_dir "$TAKE/runs" --input_path "$TAKE/requests.jsonl" --output_dir "$TAKE" \
    --max_new_tokens 200 --batch_size 20 --log_path "$TAKE/error.log" >&2
"$PYTHON" -m muse_sft.codes --input_path "$TAKE/generate_multi_runs.jsonl" --model "$TAKE/runs" --format wav \
    --output_dir "$TAKE/wavs" >/dev/null
"$PYTHON" -m scripts.demos.muse_sft_music measure "$TAKE/generate_multi_runs.jsonl" "$TAKE/wavs"

"$PYTHON" -m muse_sft.generate --ckpt_dir "$TAKE/runs" --lyrics "$TAKE/lyrics.txt" --style flute \
    --max_new_tokens 200 --output "$TAKE/song.wav"
echo "Listen to $TAKE/song.wav: a flute that is asked for do re mi softly, and then la so mi loudly."

# Sourced by demo.sh. Whole recordings of digit strings in two voices -> Mimi's tokens -> a tiny model -> wavs, which
# Whisper checks.
export PYTHONPATH="$ROOT:$ROOT/kernels${PYTHONPATH:+:$PYTHONPATH}"
TAKE=$(mktemp -d "$OUT/take-XXXX") # each run of the demo has a folder of its own

make_tokens() {
    [[ -n ${QUINTET_NO_VENV:-} ]] || "$PYTHON" -m pip --quiet install --editable "$ROOT[sound]" || return
    "$PYTHON" -m scripts.demos.speech_llm_digits --output_dir "$TAKE/digits" --minutes 40 || return
    local prepare=("$PYTHON" -m speech_llm.prepare --config mimi_voices)
    "${prepare[@]}" --data "$TAKE/digits/corpus" --output_dir "$TAKE/lists" || return
    "${prepare[@]}" --data "$TAKE/digits/unseen" --output_dir "$TAKE/unseen" >/dev/null
}

if ! make_tokens; then
    echo "For the reason above this demo can make no sound here. It goes on with hummed voices, and ends with tokens."
    source "$ROOT/scripts/demos/speech_llm_tokens.sh"
    exit
fi

"$PYTHON" -m speech_llm.train --config mimi_voices --model_size tiny --model_dir "$TAKE/run" --comet_disabled \
    --train_data "$TAKE/lists/train.list" --cv_data "$TAKE/lists/cv.list" \
    --qwen_pretrain_path "$TAKE/digits/tokenizer" \
    --max_epoch 12 --lr 2e-3 --warmup_steps 40 --max_frames_in_batch 2400
"$PYTHON" -m speech_llm.export --checkpoint "$TAKE/run" --output "$TAKE/export" --average 3

text="two zero two six"
for voice in man woman; do
    clips=("$TAKE/digits/unseen/$voice"_*.wav)
    "$PYTHON" -m speech_llm.generate --checkpoint "$TAKE/export" --text "$text" --reference "${clips[0]}" --greedy \
        --output "$TAKE/$voice.wav"
done
echo "Whisper listens to strings that were not in training. wer_floor is its error on their recordings' own tokens."
"$PYTHON" -m speech_llm.evaluate --checkpoint "$TAKE/export" --data "$TAKE/digits/unseen" --wer --greedy \
    --output_dir "$TAKE/heard" || echo "For the reason above the speech is not scored."
echo "Listen to man.wav and woman.wav in $TAKE, which are asked to say \"$text\"."

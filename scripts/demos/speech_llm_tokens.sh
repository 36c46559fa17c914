# Sourced by speech_llm.sh. A tiny model learns how two hummed voices say letters, then says a new word in each.
"$PYTHON" -m scripts.demos.speech_llm_data --output_dir "$TAKE" --utterances 1500
"$PYTHON" -m speech_llm.prepare --config tiny --data "$TAKE/corpus" --output_dir "$TAKE/lists"
"$PYTHON" -m speech_llm.train --config tiny --qwen_pretrain_path "$TAKE/qwen" --model_dir "$TAKE/run" \
    --train_data "$TAKE/lists/train.list" --cv_data "$TAKE/lists/cv.list" --max_epoch 14 --comet_disabled
"$PYTHON" -m speech_llm.export --checkpoint "$TAKE/run" --output "$TAKE/export" --average 3

printf '\nThe letters a to h are the tokens 0 1, 2 3, ... 14 15 in the low voice, and 32 more in the high one.\n'
for voice in low high; do
    printf '  "faced", %4s: ' "$voice"
    "$PYTHON" -m speech_llm.generate --checkpoint "$TAKE/export" --text faced --reference "$TAKE/$voice.wav" --greedy
done

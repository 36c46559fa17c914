# Made-up songs -> a small model -> new songs as MIDI files and piano rolls.
"$PYTHON" -m scripts.demos.modelw_data "$OUT/songs"
"$PYTHON" -m modelw.trainer --model_size cpu --max_steps 400 --eval_every 100 --wandb_project "" \
    --data_dir "$OUT/songs" --cache_dir "$OUT/cache" --checkpoint_dir "$OUT/checkpoints"
"$PYTHON" -m modelw.generate "$OUT/checkpoints" --output_dir "$OUT/generated" --num_samples 4 --seed 1 \
    --tempo 128 --instrument guitar --mood happy --piano_roll
echo "Listen to $OUT/generated/midi, and look at $OUT/generated/piano_roll."

# Made-up songs -> a small model -> new songs as MIDI files and piano rolls, two bars rewritten, and a band's wav.
"$PYTHON" -m scripts.demos.modelw_data "$OUT/songs"
"$PYTHON" -m modelw.trainer --model_size cpu --encoding multitrack-v2 --max_steps 400 --eval_every 100 --wandb_project "" \
    --data_dir "$OUT/songs" --cache_dir "$OUT/cache" --checkpoint_dir "$OUT/checkpoints"
"$PYTHON" -m modelw.generate "$OUT/checkpoints" --output_dir "$OUT/generated" --num_samples 4 --seed 1 \
    --tempo 128 --instrument guitar --mood happy --piano_roll
echo "Listen to $OUT/generated/midi, and look at $OUT/generated/piano_roll."
"$PYTHON" -m modelw.api "$OUT/checkpoints" --piece "$OUT/songs/happy_000.mid" --rewrite 5-6 --key "C major" --seed 1 \
    --output "$OUT/rewritten.mid" --piano_roll --overwrite
"$PYTHON" -m modelw.api "$OUT/checkpoints" --band acoustic_guitar_nylon,bass,drums --bars 8 --tempo 128 --seed 1 \
    --output "$OUT/song.wav" --overwrite || echo "For the reason above there is no wav."

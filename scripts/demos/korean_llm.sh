# Ten short Korean texts -> tokenizer -> token file -> a model that learns them by heart -> a sample.
text=$ROOT/scripts/demos/korean_llm.txt
"$PYTHON" -m korean_llm.tokenizer --input "$text" --vocab_size 520 --output_dir "$OUT/tokenizer" --overwrite
"$PYTHON" -m korean_llm.prepare --input "$text" --tokenizer "$OUT/tokenizer" --output "$OUT/once.bin" --val_split 0
copies=()
for _ in {1..32}; do copies+=("$OUT/once.bin"); done # so that windows start at many places in the text
"$PYTHON" -m korean_llm.merge "${copies[@]}" "$OUT/train.bin" --overwrite
"$PYTHON" -m torch.distributed.run --standalone --local_addr 127.0.0.1 --nproc_per_node 1 -m korean_llm.pretrain \
    --config "$ROOT/scripts/demos/korean_llm.yaml" --train_data "$OUT/train.bin" --checkpoint_dir "$OUT/run" --fresh
echo
"$PYTHON" -m korean_llm.generate --checkpoint "$OUT/run" --tokenizer "$OUT/tokenizer" \
    --prompt "봄이 오면" --temperature 0 --max_new_tokens 50

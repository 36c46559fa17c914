# For `python -m scripts.bench.convergence --runs`: the original's recipe at three rates, and Muon on half its tokens.
AdamW 2e-3: --config tiny --precision bf16 --max_steps 1200 --lr 2e-3
AdamW 4e-3: --config tiny --precision bf16 --max_steps 1200 --lr 4e-3
AdamW 8e-3: --config tiny --precision bf16 --max_steps 1200 --lr 8e-3
tiny_fast: --config tiny_fast --precision bf16 --max_steps 600

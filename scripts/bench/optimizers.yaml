# For `python -m scripts.bench.convergence --runs`. `tiny_fast` differs from the original's recipe in Muon, and in its
# warm-up, its decay and its embedding's lr. AdamW with those three shows what is Muon's own.
The original's recipe: --config tiny --max_steps 600
AdamW 3e-3: --config tiny_fast --optimizer adamw --max_steps 600 --lr 3e-3
AdamW 6e-3: --config tiny_fast --optimizer adamw --max_steps 600
Muon: --config tiny_fast --max_steps 600

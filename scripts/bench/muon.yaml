# For `python -m scripts.bench.convergence --runs`: Muon's own gain. AdamW has all the rest of `tiny_fast`'s recipe.
AdamW 6e-3: --config tiny_fast --max_steps 600 --optimizer adamw
AdamW 3e-3: --config tiny_fast --max_steps 600 --optimizer adamw --lr 3e-3
Muon: --config tiny_fast --max_steps 600

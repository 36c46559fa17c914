#!/usr/bin/env bash
# Runs any trainer with one Slurm task a GPU, and goes on after the time limit or a preemption. From the checkout:
#   sbatch -N 2 --ntasks-per-node=8 --gres=gpu:8 -t 24:00:00 scripts/requeue.sbatch korean_llm.pretrain FLAGS...
#SBATCH --job-name=quintet
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@600
set -euo pipefail
ROOT=${QUINTET_ROOT:-$SLURM_SUBMIT_DIR}
source "$ROOT/scripts/checkout.sh"
exec srun "$PYTHON" -m "$@"

#!/usr/bin/env bash
# Runs any trainer with one Slurm task a GPU, and goes on after the time limit or a preemption. From the checkout:
#   sbatch -N 2 --ntasks-per-node=8 --gres=gpu:8 -c 8 -t 24:00:00 scripts/requeue.sbatch korean_llm.pretrain FLAGS...
# The run saves and requeues 600 s before the limit. For a limit under half an hour, pass such as --signal=USR1@120.
#SBATCH --job-name=quintet
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@600
set -euo pipefail
ROOT=${QUINTET_ROOT:-$SLURM_SUBMIT_DIR}
source "$ROOT/scripts/checkout.sh"
# In Slurm 22.05, srun does not inherit sbatch's -c.
exec srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} "$PYTHON" -m "$@"

#!/usr/bin/env bash
# data2vec 2.0 on Slurm, a task for each device. Submit it from the checkout; submit it again to go on.
#
#   DATA=/data/imagenet sbatch scripts/data2vec.sbatch                         pretrains
#   DATA=/data/imagenet FINETUNE=1 sbatch scripts/data2vec.sbatch              fine-tunes the result
#   sbatch -N 1 --gres=gpu:4 -p gpu scripts/data2vec.sbatch task.data=D common.seed=1,2
#
# sbatch's own options override the lines below. Arguments after the script's name go to data2vec.train.
#SBATCH --job-name=data2vec
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --gres=dcu:4
#SBATCH --open-mode=append
# Five minutes before the time limit the ranks get USR1, save, and requeue the job.
#SBATCH --signal=USR1@300
#SBATCH --requeue

# ======== Your site: edit this block, or set these variables when you submit ========
##SBATCH --partition=wzhdexclu10
MODULES=${MODULES:-}                        # for `module load`, such as compiler/dtk/23.10
ACTIVATE=${ACTIVATE:-}                      # a script to source, such as ~/venv/bin/activate; or set PYTHON
DATA=${DATA:-}                              # holds train/ and val/
CACHE=${CACHE:-${SLURM_TMPDIR:-}}           # a node-local folder for copies of the images
OUT=${OUT:-checkpoints}                     # fine-tuning writes to $OUT/finetune
CONFIG=${CONFIG:-base_images_only_task}     # a preset or a YAML file
FINETUNE=${FINETUNE:-0}                     # 1 fine-tunes MODEL_PATH with the recipe that belongs to CONFIG
MODEL_PATH=${MODEL_PATH:-$OUT/checkpoint_last.pt}
# =====================================================================================

set -eo pipefail
fail() { echo "error: $*" >&2; exit 2; }

# Slurm runs a copy of this file, so the checkout is where the job was submitted, or where the original lies.
ROOT=${QUINTET_ROOT:-${SLURM_SUBMIT_DIR:?submit this script with sbatch}}
if [[ ! -f $ROOT/scripts/checkout.sh ]]; then
    original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's|^ *Command=\(.*\)/scripts/data2vec.sbatch.*|\1|p')
    ROOT=${QUINTET_ROOT:-$original}
fi
[[ -f $ROOT/scripts/checkout.sh ]] || fail "the checkout was not found. Submit from it, or set QUINTET_ROOT."

if [[ -n $MODULES ]]; then
    type module &>/dev/null || source /etc/profile
    module load $MODULES
fi
[[ -z $ACTIVATE ]] || source "$ACTIVATE"
source "$ROOT/scripts/checkout.sh"
missing=$("$PYTHON" -c 'import importlib.util, sys; print(*(m for m in sys.argv[1:] if not importlib.util.find_spec(m)))' \
    torch numpy yaml PIL safetensors tensorboard tqdm)
[[ -z $missing ]] || fail "$PYTHON lacks $missing. Install them, or set MODULES, ACTIVATE or PYTHON."

settings=()
case $FINETUNE in
0) ;;
1)
    case $CONFIG in
    base_images_only_task) CONFIG=mae_imagenet_clean ;;
    large_images_only_task) CONFIG=mae_imagenet_large_clean ;;
    huge_images_only_task | huge_images14_only_task) CONFIG=mae_imagenet_huge_clean ;;
    tiny) CONFIG=tiny_finetune ;;
    esac
    settings+=("model.model_path='$MODEL_PATH'")
    OUT=$OUT/finetune
    ;;
*) fail "FINETUNE is $FINETUNE, but must be 0 or 1." ;;
esac
[[ $OUT == checkpoints ]] || settings+=("checkpoint.save_dir='$OUT'")
[[ -z $DATA ]] || settings+=("task.data='$DATA'")
[[ -z $CACHE ]] || settings+=("task.local_cache_path='$CACHE'")

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    "$PYTHON" -m data2vec.train -m --config-name "$CONFIG" "${settings[@]}" "$@"

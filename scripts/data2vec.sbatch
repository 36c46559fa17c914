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
##SBATCH --mem=50G
MODULES=${MODULES:-}                        # for `module load` after `module purge`, such as compiler/dtk/23.04
ACTIVATE=${ACTIVATE:-}                      # scripts to source, joined by ":", such as DTK's env.sh; or set PYTHON
CONDA_ENV=${CONDA_ENV:-}                    # to activate, once ACTIVATE has sourced conda's conda.sh
DATA=${DATA:-}                              # holds train/ and val/, or their shards; for a preset, ./data if that exists
CACHE=${CACHE:-${SLURM_TMPDIR:-}}           # a node-local folder for copies of the images; else USUAL_CACHE if it exists
USUAL_CACHE=scratch/cache_abaevski/imagenet
OUT=${OUT:-checkpoints}                     # fine-tuning writes to $OUT/finetune
CONFIG=${CONFIG:-base_images_only_task}     # a preset or a YAML file
FINETUNE=${FINETUNE:-0}                     # 1 fine-tunes MODEL_PATH with the recipe that belongs to CONFIG
MODEL_PATH=${MODEL_PATH:-$OUT/checkpoint_last.pt}
export HSA_FORCE_FINE_GRAIN_PCIE=${HSA_FORCE_FINE_GRAIN_PCIE-1} MIOPEN_FIND_MODE=${MIOPEN_FIND_MODE-3}  # for DCUs
export NCCL_IB_HCA=${NCCL_IB_HCA-mlx5} NCCL_IB_DISABLE=${NCCL_IB_DISABLE-0}
if [[ -e /sys/class/net/ib0 ]]; then export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME-ib0}; fi
MAX_PROCESSES=${MAX_PROCESSES:-200000}      # a lower `ulimit -u` is raised to this, where the site allows it
# =====================================================================================

set -eo pipefail
fail() { echo "error: $*" >&2; exit 2; }

# Slurm fails without a word if the folder of --output is missing, so logs/ is taken here, if there is one.
if [[ -d logs && -n ${SLURM_JOB_ID:-} ]]; then
    log=logs/${SLURM_JOB_NAME:-data2vec}-$SLURM_JOB_ID.txt
    echo "The log is $log."
    exec >>"$log" 2>&1
fi
if [[ $(ulimit -u) != unlimited ]] && (($(ulimit -u) < MAX_PROCESSES)); then
    ulimit -S -u "$MAX_PROCESSES" 2>/dev/null || ulimit -S -u hard
fi

# Slurm runs a copy of this file, so the checkout is where the job was submitted, or where the original lies.
ROOT=${QUINTET_ROOT:-${SLURM_SUBMIT_DIR:?submit this script with sbatch}}
if [[ ! -f $ROOT/scripts/checkout.sh ]]; then
    original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's|^ *Command=\(.*\)/scripts/data2vec.sbatch.*|\1|p')
    ROOT=${QUINTET_ROOT:-$original}
fi
[[ -f $ROOT/scripts/checkout.sh ]] || fail "the checkout was not found. Submit from it, or set QUINTET_ROOT."

if [[ -n $MODULES ]]; then
    type module &>/dev/null || source /etc/profile
    module purge
    module load $MODULES
fi
IFS=: read -ra site_scripts <<<"$ACTIVATE"
# In a function, so that they do not take the trainer's arguments for theirs. Nor are they written for `set -e`.
source_site() { source "$site_script" || echo "warning: $site_script ended with status $?." >&2; }
for site_script in "${site_scripts[@]}"; do
    [[ -r $site_script ]] || type -P "$site_script" >/dev/null || fail "ACTIVATE names $site_script, which cannot be read."
    source_site
done
[[ -z $CONDA_ENV ]] || conda activate "$CONDA_ENV" || fail "conda cannot activate $CONDA_ENV. Is its conda.sh in ACTIVATE?"
if [[ -n ${CONDA_PREFIX:-} && -n $ACTIVATE$CONDA_ENV ]]; then
    export LD_LIBRARY_PATH=$CONDA_PREFIX/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi
source "$ROOT/scripts/checkout.sh"
missing=$("$PYTHON" -c '
import importlib.util, sys
needed = sys.argv[1:] + (["six"] if sys.version_info < (3, 10) else [])  # for the TensorBoard writer of torch 1.13
print(*(name for name in needed if not importlib.util.find_spec(name)))' torch numpy yaml PIL safetensors tensorboard tqdm)
[[ -z $missing ]] || fail "$PYTHON lacks $missing. Install them, or set MODULES, ACTIVATE or PYTHON."

# The usual folders are for presets: a config of the user's own names its own.
if [[ ! -f $CONFIG && ! " $*" =~ \ (--config|-c[ndp]) ]]; then
    if [[ -z $DATA && -d data ]]; then DATA=data; fi
    if [[ -z $CACHE && -d $USUAL_CACHE ]]; then CACHE=$USUAL_CACHE; fi
fi

# A path that Hydra's syntax would change goes through the environment.
settings=()
set_path() {
    if [[ $3 == *[\'\$]* ]]; then
        export "QUINTET_$2=$3"
        settings+=("$1=\${oc.env:QUINTET_$2}")
    else
        settings+=("$1='$3'")
    fi
}
case $FINETUNE in
0) ;;
1)
    case $CONFIG in
    base_images_only_task) CONFIG=mae_imagenet_clean ;;
    large_images_only_task) CONFIG=mae_imagenet_large_clean ;;
    huge_images_only_task | huge_images14_only_task) CONFIG=mae_imagenet_huge_clean ;;
    tiny) CONFIG=tiny_finetune ;;
    esac
    set_path model.model_path MODEL_PATH "$MODEL_PATH"
    OUT=$OUT/finetune
    ;;
*) fail "FINETUNE is $FINETUNE, but must be 0 or 1." ;;
esac
[[ $OUT == checkpoints ]] || set_path checkpoint.save_dir OUT "$OUT"
[[ -z $DATA ]] || set_path task.data DATA "$DATA"
[[ -z $CACHE ]] || set_path task.local_cache_path CACHE "$CACHE"

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
srun --export=ALL --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    "$PYTHON" -m data2vec.train -m --config-name "$CONFIG" "${settings[@]}" "$@"

#!/usr/bin/env bash
# A target over several nodes, and its drafter on one more GPU, as the two parts of a heterogeneous job.
#
#   [MODEL=...] [DRAFT_MODEL=...] [SPECTRE_API_KEY=...] [SPECTRE_ADMIN_API_KEY=...] \
#       sbatch slurm.sbatch [flags for the target]
#
#SBATCH --job-name=spectre --time=08:00:00
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --mem=0
#SBATCH hetjob
#SBATCH --nodes=1 --ntasks-per-node=1 --gpus-per-node=1 --cpus-per-task=8 --mem=32G
set -euo pipefail

first_host() { scontrol show hostnames "$1" | sed -n 1p; }
new_token() { od -An -N32 -tx1 /dev/urandom | tr -d ' \n'; }

nodes=${SLURM_JOB_NUM_NODES_HET_GROUP_0:?submit this file with sbatch}
leader=$(first_host "$SLURM_JOB_NODELIST_HET_GROUP_0")
drafter=$(first_host "$SLURM_JOB_NODELIST_HET_GROUP_1")
echo "$leader serves HTTP once it is warm, and $drafter drafts."

# In the environment, since every user of a node can read a command line.
export SPECTRE_DIST_TOKEN=${SPECTRE_DIST_TOKEN:-$(new_token)} SPECTRE_DRAFT_TOKEN=${SPECTRE_DRAFT_TOKEN:-$(new_token)}

# The drafter serves users of its own on other nodes only if they need a key.
drafter_http=127.0.0.1
[ -z "${SPECTRE_API_KEY:-}" ] || drafter_http=0.0.0.0

# The job ends with the target, and takes the drafter with it. If the drafter ends first, the target decodes alone.
srun --het-group=1 --gpus-per-node=1 --export=ALL \
    spectre serve --model "${DRAFT_MODEL:-Qwen/Qwen3-0.6B}" --host "$drafter_http" --port 30001 \
    --draft-host 0.0.0.0 --draft-port 50051 &

# InfiniBand or RoCE. NCCL would otherwise fall back to TCP in silence.
export NCCL_NET=${NCCL_NET:-IB}

# One process on each node drives all of its GPUs. RDMA pins memory, so the login node's limit on that stays behind.
# shellcheck disable=SC2016  # Slurm sets these variables for each task, so they must expand there.
srun --het-group=0 --kill-on-bad-exit=1 --cpu-bind=none --propagate=NONE --export=ALL --label \
    bash -c 'exec spectre serve --node-rank "$SLURM_PROCID" --nnodes "$1" --tp $(($1 * SLURM_GPUS_ON_NODE)) "${@:2}"' \
    spectre "$nodes" --model "${MODEL:-Qwen/Qwen3-235B-A22B}" \
    --dist-init-addr "$leader:29500" --drafter "$drafter:50051" --drafter-plaintext "$@"

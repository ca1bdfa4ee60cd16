#!/usr/bin/env bash
# A target over the GPUs of one machine. Its drafter takes a spare card, or else runs inside the target's process.
#
#   [MODEL=...] [DRAFT_MODEL=...] [GPUS=8] gpu_machine.sh [flags for the target]
set -euo pipefail

exec spectre serve \
    --model "${MODEL:-Qwen/Qwen3-235B-A22B}" --tp "${GPUS:-8}" \
    --draft-model "${DRAFT_MODEL:-Qwen/Qwen3-0.6B}" "$@"

#!/usr/bin/env bash
# A target over all chips of one TPU host, with its drafter on the same chips. Run it on that host.
#
#   [MODEL=...] [DRAFT_MODEL=...] tpu_host.sh [flags for the target]
set -euo pipefail

# JAX is asked, since a host has 1, 4 or 8 chips, and a TPU7x chip is two devices.
devices=$(python3 -c 'import jax; print(jax.device_count("tpu"))')

exec spectre serve \
    --model "${MODEL:-Qwen/Qwen3-32B}" --tp "$devices" \
    --draft-model "${DRAFT_MODEL:-Qwen/Qwen3-0.6B}" "$@"

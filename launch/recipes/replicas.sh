#!/usr/bin/env bash
# Replicas of a target on one machine, behind SGLang's router, all sharing one drafter. It needs the package
# sglang-router. Each replica takes GPUS cards, and the drafter the next one.
#
#   [MODEL=...] [DRAFT_MODEL=...] [REPLICAS=2] [GPUS=1] [ROUTER_HOST=127.0.0.1] [PORT=30000] [POLICY=cache_aware] \
#       [DRAFT_FLAGS=...] replicas.sh [flags for each replica]
set -euo pipefail

replicas=${REPLICAS:-2}
gpus=${GPUS:-1}
port=${PORT:-30000}
drafter_port=$((port + 1))
draft_port=$((port + 2))
metrics_port=$((port + 3))
first_replica_port=$((port + 4))

# Under a scheduler, only some of the machine's cards may be ours.
IFS=, read -ra cards <<<"${CUDA_VISIBLE_DEVICES:-$(seq -s, 0 $((replicas * gpus)))}"
if ((${#cards[@]} <= replicas * gpus)); then
    echo "replicas.sh: this needs $((replicas * gpus + 1)) cards, and CUDA_VISIBLE_DEVICES has ${#cards[@]}" >&2
    exit 1
fi

# Each server finishes its running requests first.
stop() {
    jobs -p | xargs -r kill 2>/dev/null || true
    wait
}
trap stop EXIT
trap 'exit 0' INT TERM

read -ra draft_flags <<<"${DRAFT_FLAGS:-}"
CUDA_VISIBLE_DEVICES=${cards[replicas * gpus]} spectre serve --model "${DRAFT_MODEL:-Qwen/Qwen3-0.6B}" \
    --port "$drafter_port" --draft-port "$draft_port" "${draft_flags[@]}" &
pids=($!)
urls=("http://127.0.0.1:$drafter_port")

for ((replica = 0; replica < replicas; replica++)); do
    own=("${cards[@]:replica * gpus:gpus}")
    CUDA_VISIBLE_DEVICES=$(IFS=,; echo "${own[*]}") spectre serve --model "${MODEL:-Qwen/Qwen3-32B}" --tp "$gpus" \
        --port $((first_replica_port + replica)) --drafter "127.0.0.1:$draft_port" "$@" &
    pids+=($!)
    urls+=("http://127.0.0.1:$((first_replica_port + replica))")
done

# The router would wait half an hour for a server that has failed to start.
for url in "${urls[@]}"; do
    until curl --silent --fail --noproxy '*' --max-time 5 --output /dev/null "$url/health"; do
        for pid in "${pids[@]}"; do
            kill -0 "$pid" 2>/dev/null || { echo "replicas.sh: a server did not start" >&2; exit 1; }
        done
        sleep 0.5
    done
done

# Whoever may add a worker to the router gets prompts. Beyond loopback that takes the admin key, or else one that nobody
# knows. The router reads keys only from its arguments, so this one is added where `ps` doesn't show it.
router='
import os, secrets, sys
from sglang_router.launch_router import main
is_local = sys.argv[sys.argv.index("--host") + 1] in ("127.0.0.1", "::1", "localhost")
if key := os.environ.get("SPECTRE_ADMIN_API_KEY") or (not is_local and secrets.token_hex(32)):
    sys.argv += ["--control-plane-api-keys", f"admin:admin:admin:{key}"]
main()'

# The router tries a request 5 times, and by default gives a replica up after 10 failures. A policy that keeps choosing
# the dead one would lose requests meanwhile.
python3 -c "$router" --host "${ROUTER_HOST:-127.0.0.1}" --port "$port" \
    --prometheus-host 127.0.0.1 --prometheus-port "$metrics_port" --policy "${POLICY:-cache_aware}" \
    --cb-failure-threshold 2 --health-check-interval-secs 5 --worker-startup-check-interval 1 --log-level warn \
    --worker-urls "${urls[@]:1}" &
wait $!

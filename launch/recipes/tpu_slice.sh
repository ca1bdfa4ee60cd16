#!/usr/bin/env bash
# A target over all hosts of a Cloud TPU slice, and its drafter on a TPU VM of its own. Run it from a workstation.
#
#   ZONE=... TARGET_TPU=... DRAFTER_TPU=... tpu_slice.sh start [flags for the target]
#   ZONE=... TARGET_TPU=... DRAFTER_TPU=... tpu_slice.sh stop
#
# SPECTRE_API_KEY and SPECTRE_ADMIN_API_KEY, if they are set here, reach every server.
#
# shellcheck disable=SC2016  # What is in single quotes expands on the VMs.
set -euo pipefail

: "${ZONE:?name the zone of both TPUs}" "${TARGET_TPU:?name the slice}" "${DRAFTER_TPU:?name the TPU VM that drafts}"
: "${MODEL:=Qwen/Qwen3-32B}" "${DRAFT_MODEL:=Qwen/Qwen3-0.6B}"

# A process id may have been reused since it was written down.
running='[ -f spectre.pid ] && ps -ww -p "$(cat spectre.pid)" -o args= | grep -q "[s]pectre serve"'

on_every_host() {
    gcloud compute tpus tpu-vm ssh "$1" --zone="$ZONE" --worker=all --command="set -e; $2"
}

# The internal address of each host, between spaces.
addresses() {
    gcloud compute tpus tpu-vm describe "$1" --zone="$ZONE" --format='value(networkEndpoints[].ipAddress)' |
        tr ';' ' ' | grep . || { echo "found no hosts for $1" >&2; return 1; }
}

new_token() { od -An -N32 -tx1 /dev/urandom | tr -d ' \n'; }

# Copies the named variables to each host of a TPU, in a private file. A command would show in process listings.
send_secrets() (
    folder=$(mktemp -d)
    trap 'rm -r "$folder"' EXIT
    umask 077
    for name in "${@:2}" SPECTRE_API_KEY SPECTRE_ADMIN_API_KEY; do
        [ -z "${!name+set}" ] || printf 'export %s=%q\n' "$name" "${!name}"
    done >"$folder/spectre.secrets"
    gcloud compute tpus tpu-vm scp "$folder/spectre.secrets" "$1": --zone="$ZONE" --worker=all
)
read_secrets='. ./spectre.secrets; rm spectre.secrets'

ready="if $running; then echo 'a server is running here: stop it first' >&2; exit 1; fi"'
    [ -x spectre-venv/bin/spectre ] || { echo "spectre is not installed in ~/spectre-venv" >&2; exit 1; }'

# JAX starts only if all hosts of a slice start it together. Each then prints the same number.
devices_per_host() {
    local count='import jax; print("devices:", jax.local_device_count("tpu"))'
    on_every_host "$1" "$ready; spectre-venv/bin/python3 -c '$count'" | sed -n 's/^devices: //p' | tail -n 1 | grep .
}

# Prints the commands that start a server. It is detached, or a dropped connection would make gcloud start it again.
serve() {
    echo "$ready"
    echo "nohup spectre-venv/bin/spectre serve $* >spectre.log 2>&1 </dev/null &"
    echo 'echo $! >spectre.pid'
}

quoted() { printf '%q ' "$@"; }

start() {
    local drafter target hosts flags drafter_http=127.0.0.1
    drafter=$(addresses "$DRAFTER_TPU")
    target=$(addresses "$TARGET_TPU")
    read -ra hosts <<<"$target"
    [ -n "${DEVICES_PER_HOST:-}" ] || DEVICES_PER_HOST=$(devices_per_host "$TARGET_TPU")
    : "${SPECTRE_DIST_TOKEN:=$(new_token)}" "${SPECTRE_DRAFT_TOKEN:=$(new_token)}"

    # The drafter serves users of its own on other hosts only if they need a key.
    [ -z "${SPECTRE_API_KEY:-}" ] || drafter_http=$drafter
    flags=$(quoted --model "$DRAFT_MODEL" --host "$drafter_http" --port 30001 \
        --draft-host "$drafter" --draft-port 50051)
    send_secrets "$DRAFTER_TPU" SPECTRE_DRAFT_TOKEN
    on_every_host "$DRAFTER_TPU" "$read_secrets; $(serve "$flags")"

    # All hosts get one command, so each takes as its rank the place of its own address in the list.
    flags=$(quoted --model "$MODEL" --tp $((${#hosts[@]} * DEVICES_PER_HOST)) --drafter "$drafter:50051" \
        --drafter-plaintext --nnodes ${#hosts[@]} --dist-init-addr "${hosts[0]}:29500" "$@")
    send_secrets "$TARGET_TPU" SPECTRE_DRAFT_TOKEN SPECTRE_DIST_TOKEN
    on_every_host "$TARGET_TPU" "$read_secrets; hosts=($target)"'
        for i in "${!hosts[@]}"; do [[ " $(hostname -I) " != *" ${hosts[i]} "* ]] || rank=$i; done
        : "${rank:?this host has none of the addresses of the slice}"
        '"$(serve "$flags" '--node-rank "$rank"')"
    echo "Started. Worker 0 of $TARGET_TPU serves HTTP once it is warm. Each host logs to ~/spectre.log."
}

stop() {
    local tpu status=0 command="if $running; then kill \$(cat spectre.pid) || :; fi; while $running; do sleep 1; done"
    for tpu in "$TARGET_TPU" "$DRAFTER_TPU"; do # In this order, so that the target has drafts while it drains.
        on_every_host "$tpu" "$command" || status=$?
    done
    return $status
}

case ${1:-} in
start) start "${@:2}" ;;
stop) stop ;;
*) echo "usage: $0 start [flags for the target] | stop" >&2; exit 2 ;;
esac

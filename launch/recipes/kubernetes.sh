#!/usr/bin/env bash
# Applies kubernetes.yaml with your image, after making the tokens that its pods share.
#
#   kubernetes.sh IMAGE [flags for kubectl, such as --namespace]
set -euo pipefail

image=${1:?name the image that you built from the Dockerfile}
shift

# Running pods keep the tokens that they started with, so a second run makes no new ones.
existing=$(kubectl "$@" get secret spectre-tokens --ignore-not-found --output=name)
if [ -z "$existing" ]; then
    for name in SPECTRE_DIST_TOKEN SPECTRE_DRAFT_TOKEN; do
        echo "$name=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')"
    done | kubectl "$@" create secret generic spectre-tokens --from-env-file=/dev/stdin
fi
sed "s|spectre-jax:placeholder|$image|" "$(dirname "$0")/kubernetes.yaml" | kubectl "$@" apply -f -

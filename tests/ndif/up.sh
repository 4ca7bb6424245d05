#!/bin/bash
# Starts the real NDIF server on loopback, piece by piece: `ndif start` would listen on every interface.
set -eu; source "$(dirname "$0")/env.sh"; cd "$RUN"
bg() { n=$1; shift; setsid "$@" >"$n.log" 2>&1 </dev/null & echo $! >"$n.pid"; }
await() { for _ in $(seq 140); do "$@" >/dev/null 2>&1 && return; kill -0 "$(cat $n.pid)" || break; sleep .5; done; echo "$n failed: see $RUN/$n.log"; exit 1; }
[ -f "$HOME/.ray/auth_token" ] || ray get-auth-token --generate >/dev/null 2>&1  # Ray 2.61 wants one; kept under $RUN
bg redis redis-server --bind 127.0.0.1 --port 6399 --save ''
bg s3 moto_server -H 127.0.0.1 -p 9000
bg ray ray start --head --block --node-ip-address=127.0.0.1 --port=6385 --disable-usage-stats \
  --include-dashboard=true --dashboard-host=127.0.0.1 --num-cpus=3 --num-gpus=1 \
  --object-store-memory=300000000 --temp-dir="$RUN/ray" \
  --resources='{"head":10,"cuda_memory_bytes":8000000000,"cpu_memory_bytes":8000000000}'
await grep -q 'Ray runtime started' ray.log
RAY_ADDRESS=127.0.0.1:6385 python -m ndif.services.ray.deployments.controller.controller >controller.log 2>&1
echo 'APP: {PYMOUNT: false}' >api.yaml  # else requests over 1 MiB fail (nnsight's .save mount breaks anyio)
bg api env NNSIGHT_CONFIG="$RUN/api.yaml" gunicorn -c python:ndif.services.api.gunicorn_conf -b 127.0.0.1:8001 ndif.services.api.app:app
await curl -fs "$NDIF_API_URL/connected"
echo "up: NDIF_HOST=$NDIF_API_URL"

# The settings of the test server; the other scripts source this file. Every switch matters: together they
# hold Ray to loopback and stop its calls to outside addresses.
KIT=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
SRV=${SRV:-$HOME/.cache/ndif-server}  # the server's own Python environment
RUN=${RUN:-${TMPDIR:-/tmp}/ndif-run}  # logs and process ids; keep the path short, for Ray's Unix sockets
mkdir -p "$RUN"
RUN=$(cd "$RUN" && pwd)

export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}
export HOME=$RUN PATH=$SRV/bin:$PATH PYTHONPATH=$KIT OMP_NUM_THREADS=1
unset PYTHONDONTWRITEBYTECODE  # or each of Ray's processes would compile its imports anew

# Without this file Ray probes cloud metadata addresses, even with usage statistics off.
echo 'provider: {type: local}' > "$HOME/ray_bootstrap_config.yaml"
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://  # "off" alone still posts once
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0  # makes the node 127.0.0.1, with no probe for a route outward
export RAY_GRAFANA_HOST=DISABLED RAY_TMPDIR=$RUN GRPC_ENABLE_FORK_SUPPORT=0
export PYTHONUNBUFFERED=1 AWS_EC2_METADATA_DISABLED=true HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_UPDATE_CHECK=1

export NDIF_REDIS_URL=redis://127.0.0.1:6399 NDIF_OBJECT_STORE_URL=http://127.0.0.1:9000
export NDIF_RAY_ADDRESS=ray://127.0.0.1:10001 NDIF_API_URL=http://127.0.0.1:8001
export NDIF_HOST=$NDIF_API_URL NDIF_LOKI_URL= NDIF_INFLUX_URL= NDIF_POSTGRES_URL=
export NDIF_DEFAULT_MODEL_ACTOR_CLASS=ndif_cpu.CpuActor NDIF_SANDBOX_POOL_SIZE=1
export NDIF_DEFAULT_DTYPE=${NDIF_DEFAULT_DTYPE:-float32}  # the server's own default is bfloat16
export NDIF_AUTOSCALING_MAX_REPLICAS=1
export NDIF_MIN_NNSIGHT_VERSION=0.8.0  # so that a test can meet a real refusal

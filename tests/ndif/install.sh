#!/bin/bash
# Installs the real NDIF server, CPU only, in an environment of its own (it needs Python 3.12).
set -eu; SRV=${SRV:-$HOME/.cache/ndif-server}
[ -f "$SRV/.installed" ] && exit
command -v micromamba >/dev/null || { echo "The test server needs micromamba on the PATH." >&2; exit 1; }
# The pins matter: nnsight 0.8.1 works as the client, but cannot deploy a model on this server.
micromamba create -q -y -p "$SRV" --override-channels -c conda-forge python=3.12 pytorch-cpu=2.13.0 redis-server pip
"$SRV/bin/python" -m pip install -q "ndif[api,ray]==0.1.2" nnsight==0.8.0 transformers==5.22.2 ray==2.61.0 "moto[s3]" flask flask-cors
touch "$SRV/.installed"

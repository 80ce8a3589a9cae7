#!/bin/sh
# The CUDA tests and a short benchmark, on a GPU machine, within 10 minutes. With no network, bring .whl/
# from `make wheels`. The two run one after the other, so that the benchmark has the card to itself.
set -eu
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
if [ -d .whl ]; then
    site=$(mktemp -d)
    trap 'rm -rf "$site"' EXIT
    "$python" -m pip install --quiet --no-index --no-deps --target "$site" .whl/*.whl
    export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}"
fi
"$python" -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU here. Use: make test')"

status=0
timeout 360 "$python" -m pytest -q -m cuda tests/gpu tests/engine/test_sharing.py || status=1
timeout 200 "$python" -m benchmarks.speed --models glm-ocr --workloads long-stream --rounds 1 --starts 1 || status=1
exit $status

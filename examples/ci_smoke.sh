#!/usr/bin/env bash
# A smoke test to copy into your CI: slides → a model → predictions → heatmaps, on a CPU, in a minute.
# It needs wsitool on the PATH. Cache ~/.cache/huggingface to avoid downloading the encoder (47 MB).
set -euo pipefail
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"

wsitool sample . --slides 9
wsitool train slides/ --labels labels.csv --arch abmil --encoder resnet18 --mpp 2 --set epochs=5
wsitool predict slides/sample-001.tiff --format csv | grep '^sample-001,'
wsitool heatmap predictions/
test -s heatmaps/sample-001.heatmap.html
echo "wsitool works" >&2

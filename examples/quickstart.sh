#!/usr/bin/env bash
# Generate synthetic slides, train a classifier on them, and draw a heatmap.
# docs/tutorial-classifier.md explains each step.
# Usage: examples/quickstart.sh [DIRECTORY]
set -euo pipefail
source "$(dirname "$0")/environment.sh" ""

mkdir -p "${1:-quickstart}"
cd "${1:-quickstart}"

wsitool sample . --slides 12                                # slides/, labels.csv
wsitool mask slides/                                        # masks/
wsitool tile masks/                                         # tiles/
wsitool embed tiles/ --encoder resnet18                     # features/
wsitool train features/ --labels labels.csv --set epochs=3  # model/

# A slide that the model has never seen: the second of each sample has a low-grade lesion.
wsitool sample unseen/ --slides 2 --seed 1
wsitool predict unseen/slides/sample-001.tiff               # predictions/
wsitool heatmap predictions/                                # heatmaps/

echo "Open $PWD/heatmaps/index.html" >&2

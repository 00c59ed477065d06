#!/usr/bin/env bash
# Predict survival from slides and age on a synthetic cohort, and check for confounding by site.
# docs/tutorial-survival.md explains each step.
# Usage: examples/study.sh [DIRECTORY]
set -euo pipefail
source "$(dirname "$0")/environment.sh" ""

mkdir -p "${1:-study}"
cd "${1:-study}"

wsitool sample .                                  # slides/, labels.csv
wsitool embed slides/ --encoder resnet18 --mpp 1  # features/
wsitool train features/ --labels labels.csv --arch abmil --folds 3 \
    --time-column time_months --event-column event --covariate age --site-column site
wsitool evaluate model/ --labels labels.csv       # evaluation/

# Slides that the model has never seen: a benign one, a low-grade one and a high-grade one.
wsitool sample unseen/ --slides 3 --seed 1
wsitool predict unseen/slides/ --clinical unseen/labels.csv
wsitool heatmap predictions/sample-002.attention.parquet --map effect

echo "Open $PWD/evaluation/index.html and $PWD/heatmaps/index.html" >&2

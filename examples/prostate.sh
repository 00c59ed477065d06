#!/usr/bin/env bash
# The two-stage prostate grader on synthetic slides, with a small backbone and a short schedule.
# docs/tutorial-prostate.md explains each step.
# Usage: examples/prostate.sh [DIRECTORY [OPTION OF train]...]
set -euo pipefail
source "$(dirname "$0")/environment.sh" ""

mkdir -p "${1:-prostate}"
cd "${1:-prostate}"

wsitool sample . --slides 15
wsitool tile slides/ --preset prostate |
    wsitool train - --labels labels.csv --arch two-stage --backbone resnet18 --budget 4 \
        --set epochs=1 --set grade_frozen_epochs=20 --set learning_rate=3e-4 \
        --tile-labels lesions/ --tile-class Tumor=Gleason4 "${@:2}"

# A slide that the model has never seen: the third of each sample has a high-grade lesion.
wsitool sample unseen/ --slides 3 --seed 1
wsitool select unseen/slides/sample-002.tiff --budget 4  # selected/
wsitool predict unseen/slides/sample-002.tiff            # predictions/
wsitool heatmap predictions/                             # heatmaps/
wsitool heatmap predictions/ --map class -o classes/

echo "Open $PWD/heatmaps/index.html and $PWD/classes/index.html" >&2

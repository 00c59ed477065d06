#!/usr/bin/env bash
# Table 2 of the prostate paper: train a model for each row, in ./ablations/.
# Usage: examples/prostate_ablations.sh SLIDES LABELS TILE_IMAGES IMAGE_MPP [OPTION OF train]...
# TILE_IMAGES has a directory of images for each class, and none from a test patient.
set -euo pipefail
if (($# < 4)); then
    sed -n '3s/# //p' "$0" >&2
    exit 2
fi
source "$(dirname "$0")/environment.sh" ""

common_arguments=(ablations/tiles --labels "$2" --paper --work-dir ablations/work)
pretraining_options=(--pretrain "$3" --pretrain-mpp "$4")
options=("${@:5}")

# Variants with the same screen or pretraining reuse its checkpoint from the work directory.
train_variant() {
    wsitool train "${common_arguments[@]}" -o "ablations/$1" "${options[@]}" "${@:2}" >&2
    python -c 'import json, sys
metrics = json.load(open(f"ablations/{sys.argv[1]}/run/metrics.json"))
print(sys.argv[1], *(metrics[name] for name in ("accuracy", "kappa", "auc")), sep="\t")' "$1"
}

wsitool tile "$1" --preset prostate --mask-method hue -o ablations/tiles >&2
printf 'model\taccuracy\tkappa\tauc\n'
train_variant att-cluster-two-stage --arch two-stage "${pretraining_options[@]}"
train_variant no-transfer --arch two-stage
train_variant att-no-dropout --arch two-stage "${pretraining_options[@]}" --method attention --set instance_dropout=0
train_variant att-two-stage --arch two-stage "${pretraining_options[@]}" --method attention
train_variant br-two-stage --arch two-stage "${pretraining_options[@]}" --method blue-ratio
train_variant one-stage --arch one-stage "${pretraining_options[@]}"

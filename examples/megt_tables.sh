#!/usr/bin/env bash
# Reproduce Tables I to III of the MEGT paper on your own cohort, in ./tables/.
# Usage: examples/megt_tables.sh FEATURES LABELS [OPTION OF train]...
# FEATURES has two scales. FOLDS sets the fold count (default 5). DRY_RUN=1 only prints the commands.
set -euo pipefail
if (($# < 2)); then
    sed -n '3s/# //p' "$0" >&2
    exit 2
fi
source "$(dirname "$0")/environment.sh" ""

features=$1 labels=$2 options=("${@:3}")
run_wsitool() {
    if [[ -n ${DRY_RUN:-} ]]; then printf '%s\t' "$@" && echo; else wsitool "$@"; fi
}
train_models() {
    run_wsitool train "$features" --labels "$labels" --folds "${FOLDS:-5}" --paper \
        -o "tables/$1" "${@:2}" "${options[@]}"
}
# Tabulate each model's metrics with confidence intervals, and its differences from the first model.
write_table() {
    run_wsitool evaluate "${@:2}" --labels "$labels" -o "tables/$1/evaluation"
}

train_models 1 --arch megt,egt,mean,max,abmil,gcn-mil,dsmil,transmil,remix,gtp,ms-max,ms-abmil,dsmil-lc,h2-mil
write_table 1 tables/1/megt tables/1

train_models 2/egt-m --arch egt --set prune=false --set graph_layer=false
train_models 2/egt-tpm --arch egt --set graph_layer=false
train_models 2/egt-gtl --arch egt --set prune=false
train_models 2/egt-knn --arch egt --set adjacency=knn
write_table 2 tables/1/egt tables/2

train_models 3/a --set low_layers=2
train_models 3/b --set high_layers=1
train_models 3/c --set high_layers=4
train_models 3/d --set fusion_modules=1
train_models 3/e --set fusion_modules=4
for fusion in concatenation all-attention class-token; do  # Fig. 4
    train_models "3/$fusion" --set "fusion=$fusion"
done
write_table 3 tables/1/megt tables/3

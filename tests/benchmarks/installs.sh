#!/usr/bin/env bash
# The quick start, view and doctor in two new environments: one from a wheel, one from this clone's git URL.
# Each starts without extras. A slide that needs one must name it, and open once it is installed.
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python3.14 -m pip --quiet wheel --no-deps "$project"
python3.14 -m zipfile --extract "$project/tests/slides/ome_zarr_stores.zip" stores
for source in "$scratch"/*.whl "git+file://$project"; do
    python3.14 -m venv --clear environment
    environment/bin/pip --quiet install --no-compile "$source"
    rm -rf quickstart
    PATH=$scratch/environment/bin:/usr/bin:/bin bash <(grep -v '^source' "$project/examples/quickstart.sh") >/dev/null
    environment/bin/wsitool doctor >/dev/null
    coproc viewer { exec environment/bin/wsitool view quickstart/predictions --no-browser; }
    read -r address <&"${viewer[0]}"
    curl --silent --show-error --fail --location --noproxy '*' "$address" | grep -c sample-001 >/dev/null
    kill "$viewer_PID" && wait "$viewer_PID" || true
    PYTHONPATH=$project environment/bin/python -c '
from tests.slide_files import make_tissue_image
from tests.slides.scanner_files import write_czi
write_czi("jpeg-xr.czi", make_tissue_image())'
    for pair in zarr=stores/v05.ome.zarr fastslide=jpeg-xr.czi; do
        extra=${pair%%=*} slide=${pair#*=}
        if environment/bin/wsitool mask "$slide" --force 2>stderr.txt; then
            echo "$slide was read without the extra $extra" >&2
            exit 1
        fi
        grep --fixed-strings --quiet "pip install 'wsitool[$extra]'" stderr.txt
        environment/bin/pip --quiet install --no-compile "wsitool[$extra]"
        environment/bin/wsitool mask "$slide" --force >/dev/null
    done
    echo "$source works: $(ls quickstart/heatmaps | xargs)"
done

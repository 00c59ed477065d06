# Sourced by the scripts that must run on a fresh machine: sets up .venv and puts it on the PATH.
# Usage: source environment.sh [EXTRA]

project=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$project/.venv
# The stamp is a copy of pyproject.toml, so a change to the requirements triggers a reinstall.
install_stamp=$venv/installed${1:+-$1}.toml

# uv downloads and unpacks wheels in parallel. It ignores pip's configuration, so the index, the
# certificate bundle and the timeout are passed in its environment variables.
install_with_uv() (
    "$venv/bin/python" -m pip install --quiet uv || exit
    pip_settings=$("$venv/bin/python" -m pip config list)
    for section in global install :env:; do  # in order of increasing precedence
        while IFS="'" read -r key value _; do
            case $key in
            "$section.index-url=") export UV_DEFAULT_INDEX=$value ;;
            "$section.cert=") export SSL_CERT_FILE=$value ;;
            "$section.timeout=" | "$section.default-timeout=") export UV_HTTP_TIMEOUT=${value%.*} ;;
            esac
        done <<<"$pip_settings"
    done
    "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" "$@"
)

if ! cmp -s "$project/pyproject.toml" "$install_stamp"; then
    version=$(<"$project/.python-version")
    python=${PYTHON:-python$version}
    if ! command -v "$python" >/dev/null; then
        echo "wsitool needs Python $version; name one with PYTHON=/path/to/python" >&2
        exit 1
    fi
    echo "Installing into $venv" >&2
    "$python" -m venv "$venv"
    requirement=$project${1:+[$1]}
    if ! install_with_uv --editable "$requirement"; then
        echo "uv failed, so pip is used" >&2
        "$venv/bin/python" -m pip install --quiet --no-compile --editable "$requirement"
    fi
    cp "$project/pyproject.toml" "$install_stamp"
    cp "$project/pyproject.toml" "$venv/installed.toml"  # an extra includes the base install
fi
export PATH=$venv/bin:$PATH
unset PYTHONDONTWRITEBYTECODE  # only the modules that get used are compiled, and then only once

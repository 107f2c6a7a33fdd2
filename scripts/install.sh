#!/usr/bin/env bash
# Usage: scripts/install.sh VENV PYTHON_VERSION UV_PIP_INSTALL_ARGUMENT...
#
# Installs packages into VENV with uv. Creates VENV if it is missing, and recreates it if it has
# another Python version. Relative paths are resolved against the project root.
set -euo pipefail
cd "$(dirname "$0")/.."

exit_with_error() {
    printf '%s\n' "$@" >&2
    exit 1
}

# Runs a system Python outside the project root, where a pyenv shim fails if pyenv lacks the
# version in .python-version.
run_system_python() (
    cd / && python3 "$@"
)

# Succeeds if the executable $1 is uv $uv_version or later.
check_uv_version() {
    local actual
    actual=$("$1" --version 2>/dev/null | cut -d ' ' -f 2) || return
    printf '%s\n' "$uv_version" "$actual" | sort -C -V
}

bootstrap_uv() {
    echo "Installing uv $uv_version into .uv." >&2
    run_system_python -m venv --clear "$PWD/.uv" && .uv/bin/pip install --quiet "uv==$uv_version" ||
        exit_with_error "Cannot install uv with python3's venv and pip." \
            "Install python3-venv, or uv $uv_version or later: https://docs.astral.sh/uv/"
}

find_python() {
    # pyenv's shims run only the selected versions, so search its other versions directly.
    local directory search_path=$PATH
    for directory in "${PYENV_ROOT:-$HOME/.pyenv}/versions/$python_version".*/bin; do
        search_path+=:$directory
    done
    PATH=$search_path "$uv" python find --system --no-project "$python_version" 2>/dev/null
}

download_python() {
    echo "Python $python_version was not found. Downloading it with uv." >&2
    "$uv" python install --no-bin "$python_version" >&2
}

create_venv() {
    local python
    python=$(find_python || { download_python && find_python; }) || exit_with_error \
        "Python $python_version is required. Install it with one of these commands, and retry:" \
        "  pyenv install $python_version" \
        "  brew install python@$python_version" \
        "  sudo apt-get install python$python_version    # Ubuntu may need ppa:deadsnakes/ppa" \
        "  conda create --name python$python_version python=$python_version    # then activate it"
    if [ -f "$venv/pyvenv.cfg" ]; then
        echo "Replacing $venv, which does not run Python $python_version." >&2
    fi
    "$uv" venv --quiet --clear --no-project --python "$python" "$venv"
}

[ $# -ge 3 ] || exit_with_error "Usage: $0 VENV PYTHON_VERSION UV_PIP_INSTALL_ARGUMENT..."
venv=$1 python_version=$2
shift 2

uv_version=$(sed -n 's/^uv==//p' constraints.txt)
uv=$(command -v uv || true)
if ! check_uv_version "$uv"; then
    uv=$PWD/.uv/bin/uv
    check_uv_version "$uv" || bootstrap_uv
fi

# uv ignores pip's configuration and the system's CA certificates, which a package mirror needs.
export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-true}
pip_index=${PIP_INDEX_URL:-$(run_system_python -m pip config get global.index-url 2>/dev/null || true)}
if [ -n "$pip_index" ]; then
    export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$pip_index}
fi

venv_version=$("$venv/bin/python" -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null || true)
[ "$venv_version" = "$python_version" ] || create_venv

echo "Installing packages into $venv." >&2
# Without bytecode, Ray's first start on a busy machine exceeds its fixed timeout of 30 seconds.
"$uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" "$@"

#!/usr/bin/env bash
# Unpacks QEMU, an aarch64 Python and LiteRT's aarch64 wheel into a folder, on Debian 12. It installs nothing.
# Usage: set_up_arm.sh FOLDER PYTHON, where PYTHON has the LiteRT and NumPy whose versions are wanted.
set -euo pipefail
folder=$(realpath -m "$1") python=$2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

unpack() {
    local architecture=$1 target=$2
    shift 2
    local state=$scratch/$architecture
    # An index of its own, so that the system need not know the architecture.
    local options=(-qq -o "Dir::State::Lists=$state" -o "Dir::Cache=$state" -o "APT::Sandbox::User=$(id -un)"
        -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture" -o Dir::State::Status=/dev/null)
    mkdir -p "$state/partial" "$target"
    apt-get "${options[@]}" update
    (cd "$state" && apt-get "${options[@]}" download "$@")
    find "$state" -name '*.deb' -exec dpkg-deb --extract {} "$target" \;
}

unpack "$(dpkg --print-architecture)" "$folder/qemu" qemu-user libcapstone4 libglib2.0-0 libnuma1 liburing2
find "$folder/qemu/usr/bin" -name 'qemu-*' -not -name qemu-aarch64 -delete
unpack arm64 "$folder/system" python3.11-minimal libpython3.11-{minimal,stdlib} \
    libc6 libexpat1 libffi8 libgcc-s1 libstdc++6 zlib1g
"$python" -m pip freeze | grep -iE '^(ai.edge.litert|numpy)==' >"$scratch/wheels"
"$python" -m pip install --quiet --disable-pip-version-check --no-deps --no-compile --only-binary :all: \
    --python-version 3.11 --platform=manylinux_2_{27,28}_aarch64 --target "$folder/wheels" --requirement "$scratch/wheels"

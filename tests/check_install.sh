#!/usr/bin/env bash
# Installs the last commit as users do, each way in a clean environment outside the checkout, and
# runs `train`, `predict` and `label` there.
#
#     tests/check_install.sh [wheel] [git]      # both, if neither is named
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export PROTODIFF_CACHE="$scratch/cache"
git clone --quiet "$checkout" source

install() {
    "$bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"
}

install_wheel() {
    # `build` makes the wheel from the sdist, so a file that either lacks is missed below.
    install --target builder build
    PYTHONPATH="$PWD/builder" "$bin/python" -m build --outdir dist ../source >build.log 2>&1 ||
        { cat build.log >&2 && return 1; }
    install dist/*.whl
}

install_git() {
    install "git+file://$scratch/source"
}

check_every_file_arrived() {
    local site
    site="$("$bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
    same() { diff --recursive --brief --exclude=__pycache__ "$@"; }
    # The checkout's configs/ is installed inside the package.
    same --exclude=configs ../source/protodiff_jax "$site/protodiff_jax"
    same ../source/configs "$site/protodiff_jax/configs"
    same ../source/LICENSE "$site"/protodiff_jax-*.dist-info/licenses/LICENSE
}

write_inputs() {
    PYTHONPATH=../source/tests "$bin/python" - <<'PYTHON'
from pathlib import Path

from tiny_models import picture, write_model

write_model(Path("encoder"), "resnet")
classes = {
    f"data/{split}/{split}{number}": ((40 * number, 80 * place, 200 - 40 * number), 20)
    for place, split in enumerate(("train", "val", "test"))
    for number in range(6)
}
classes |= {"support/red": ("#d33", 3), "support/blue": ("#33d", 3), "new": ("#d33", 4)}
for folder, (colour, count) in classes.items():
    Path(folder).mkdir(parents=True)
    for seed in range(count):
        picture(colour, seed + count).save(f"{folder}/{seed}.png")
PYTHON
}

predict() {
    rm -f labels.csv
    "$bin/protodiff" predict --support=support --query=new --out=labels.csv "$@"
    [ "$(grep -c ',red,[01]' labels.csv)" = 4 ] || { cat labels.csv >&2 && return 1; }
}

serve_the_app() {
    "$bin/python" - "$bin/protodiff" <<'PYTHON'
import subprocess
import sys
from urllib.request import urlopen

flags = "--data=new", "--encoder=encoder", "--no-browser"
with subprocess.Popen([sys.argv[1], "label", *flags], stdout=subprocess.PIPE, text=True) as server:
    try:
        address = server.stdout.readline().strip()
        assert all(urlopen(address + path).read() for path in ("", "page/app.js", "image/0/small"))
    finally:
        server.kill()
PYTHON
}

[ $# -gt 0 ] || set -- wheel git
for way in "$@"; do
    mkdir "$scratch/$way" && cd "$scratch/$way"
    "${PYTHON:-python3}" -m venv environment
    bin="$PWD/environment/bin"
    "install_$way"
    check_every_file_arrived
    write_inputs
    "$bin/protodiff" train --config=mini_1shot:smoke --data=data --workdir=run
    predict --workdir=run
    predict --encoder=encoder --unlabelled=new --report=labels.html
    grep -q 'data:image/' labels.html
    serve_the_app
    echo "$way: installed, trained, predicted and served the app."
done

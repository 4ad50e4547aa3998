#!/bin/sh
# Creates a virtual environment with a suitable torch: yours if you have one, else 2.13.0.
set -eu
venv=$1
has_torch() {
  "$1" -c 'import sys, torch; sys.exit(torch.__version__ < "2.11.0.dev")' 2>/dev/null
}

[ -x "$venv/bin/python" ] || "$PYTHON" -m venv "$venv"
has_torch "$venv/bin/python" && exit
if has_torch "$PYTHON"; then
  # --system-site-packages would miss a torch that is itself in a virtual environment.
  packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  "$PYTHON" -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])' \
    >"$packages/borrowed_torch.pth"
else
  "$venv/bin/python" -m pip install --quiet torch==2.13.0
fi

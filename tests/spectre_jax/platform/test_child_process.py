import subprocess
import sys
from unittest import mock

from spectre_jax.child_process import start_python


def test_child_imports_from_our_path_and_not_from_its_current_folder(tmp_path):
    for name in ("ours", "current"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "which.py").write_text(f"import os, sys; print('{name}', os.environ['A'], sys.argv[1])")
    with mock.patch.object(sys, "path", [str(tmp_path / "ours")]):
        child = start_python("-m", "which", 7, environment={"A": "b"}, cwd=tmp_path / "current", stdout=subprocess.PIPE)
    assert child.communicate()[0] == b"ours b 7\n"

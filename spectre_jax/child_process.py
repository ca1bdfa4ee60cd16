"""Starts Python in a child process. It imports nothing else of ours, so a process without JAX can use it."""

import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

Child = subprocess.Popen[bytes]


def start_python(*arguments: object, environment: Mapping[str, str] = os.environ, **options: Any) -> Child:
    """Starts this interpreter with `arguments`, such as "-m" and a module. `options` are those of `Popen`.

    The child gets our import path, so it runs the same code as we do. `-P` keeps the current folder from shadowing it.
    """
    variables = {**environment, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-P", *map(str, arguments)], env=variables, **options)

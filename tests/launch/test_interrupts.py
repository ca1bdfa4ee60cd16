"""A signal ends the command wherever it lands. Each test sends it from the very place that would drop it."""

import signal
import subprocess
import sys

import pytest

from launch.cli import main

# The command's module is replaced, so that nothing slow loads. `land` runs as it is imported, or as it runs.
PROGRAM = """
import gc, importlib.abc, importlib.util, signal, sys, time
from launch.cli import main

place, moment, number, *arguments = sys.argv[1:]

def send(*_):
    gc.callbacks.clear()
    signal.raise_signal(int(number))

def land():
    if place == "collector":
        gc.callbacks.append(send)
        gc.collect()
    elif place == "finalizer":
        type("Garbage", (), {"__del__": send})()
    else:
        try:
            send()
        except BaseException as error:
            if place == "converted":
                raise ImportError("initialization failed") from error

def run(args):
    try:
        land()
        if place != "swallowed at the end":
            time.sleep(600)
    finally:
        print("tidied up")

class Command(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        return importlib.util.spec_from_loader(name, self) if name == f"launch.{arguments[0]}" else None

    def exec_module(self, module):
        module.run = run
        if moment == "importing":
            land()

sys.meta_path.insert(0, Command())
sys.exit(main(arguments))
"""
SERVE, GENERATE, CHECK = ["serve", "--model=m"], ["generate", "a", "--model=m"], ["check"]


def interrupted(place, moment, number, arguments):
    command = [sys.executable, "-c", PROGRAM, place, moment, str(int(number)), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize("place", ["collector", "finalizer", "swallowed", "swallowed at the end", "converted"])
def test_ctrl_c_that_python_or_a_library_drops_still_ends_the_command(place):
    assert interrupted(place, "running", signal.SIGINT, GENERATE) == (130, "tidied up\n", "")


@pytest.mark.parametrize("arguments", [SERVE, CHECK], ids=["serve", "check"])
def test_sigterm_that_is_dropped_still_ends_a_command_that_tidies_up(arguments):
    assert interrupted("collector", "running", signal.SIGTERM, arguments) == (130, "tidied up\n", "")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_signal_while_the_command_is_imported_ends_it_at_once(number, status):
    assert interrupted("collector", "importing", number, SERVE) == (status, "", "")


def test_command_that_is_called_from_python_gives_the_handlers_back():
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.unraisablehook
    assert main(["bench", "--sweep"]) == 1
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.unraisablehook) == before

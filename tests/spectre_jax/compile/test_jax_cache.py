import os
import subprocess
import sys

START = """
import jax
from spectre_jax.compile.jax_cache import repairing_jax_cache

jax.monitoring.register_event_listener(lambda event, **_: event.endswith("cache_hits") and print("hit"))
with repairing_jax_cache():
    print(jax.jit(lambda x: x + 1)(1))
"""


def test_damaged_entry_in_jaxs_own_cache_is_replaced(tmp_path):
    def start():
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        return subprocess.run([sys.executable, "-c", START], env=variables, capture_output=True, text=True, check=True)

    start()
    (entry,) = tmp_path.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    repairing, repaired = start(), start()
    assert (repairing.stdout, "is damaged" in repairing.stderr) == ("2\n", True)
    assert (repaired.stdout, "is damaged" in repaired.stderr) == ("hit\n2\n", False)

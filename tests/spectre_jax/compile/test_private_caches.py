"""Nothing that another user could have written in a cache is run."""

import errno
import os
import pickle
import shutil
import zlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from kernels_pallas import private_files
from kernels_pallas.cpu import library
from spectre_jax.compile.program_cache import ProgramCache, without_jax_cache
from spectre_jax.platform.host import cache_folder
from tests.support.cpu_kernels import load

OTHER_USER = 54321


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can make a file of another user")
    os.chown(path, OTHER_USER, OTHER_USER)


def open_to_all(path):
    path.chmod(0o777)


@pytest.fixture
def shared(tmp_path):
    """JAX's cache is set to a folder that all may write to."""
    folder, before = tmp_path / "shared", jax.config.values["jax_compilation_cache_dir"]
    folder.mkdir()
    open_to_all(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    compilation_cache.reset_cache()
    yield folder
    jax.config.update("jax_compilation_cache_dir", before)
    compilation_cache.reset_cache()


def keep_a_program():
    cache = ProgramCache(jax.devices()[:1])
    cache.compile("sine.link", jax.jit(jnp.sin).lower(np.zeros(3, np.float32)), {})
    return cache


@pytest.mark.parametrize("expose", [give_away, open_to_all])
def test_program_that_another_user_could_have_written_is_not_unpickled(shared, tmp_path, expose, request):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    cache = keep_a_program()
    (entry,) = (path for path in (shared / "spectre-programs").iterdir() if not path.suffix)
    assert (entry.parent.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.write_bytes(zlib.compress(pickle.dumps(Marker())))
    expose(entry)
    request.getfixturevalue("_loaded_programs").unload()
    assert cache.load("sine.link") is None
    assert keep_a_program().load("sine.link") is not None
    assert not (tmp_path / "unpickled").exists()


def test_users_who_share_a_folder_each_keep_their_programs_in_it(shared):
    (shared / "spectre-programs").mkdir()
    give_away(shared / "spectre-programs")
    assert keep_a_program().load("sine.link") is not None
    assert [path.parent.name for path in shared.glob("*/sine.link")] == [f"spectre-programs-{os.geteuid()}"]


def test_link_or_pipe_is_not_read(tmp_path):
    private_files.write_private(tmp_path / "file", b"ours")
    (tmp_path / "link").symlink_to(tmp_path / "file")
    os.mkfifo(tmp_path / "pipe", 0o600)
    assert [private_files.read_private(tmp_path / name) for name in ("file", "link", "pipe")] == [b"ours", b"", b""]


def test_jaxs_own_cache_is_not_read_until_the_last_holder_lets_go(shared):
    def is_read():
        events = []
        jax.monitoring.register_event_listener(listener := lambda event, **_: events.append(event))
        jax.jit(lambda x: x + 1).lower(1).compile()
        jax.monitoring.unregister_event_listener(listener)
        return any(event.endswith("cache_hits") for event in events)

    assert [is_read(), is_read()] == [False, True]
    with without_jax_cache():
        keep_a_program()
        assert not is_read()
    assert is_read()
    assert jax.config.values["jax_compilation_cache_dir"] == str(shared)


def test_user_who_turns_caching_off_gets_no_cache_and_keeps_that_setting(shared):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        with without_jax_cache():
            keep_a_program()
        assert not jax.config.values["jax_enable_compilation_cache"]
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert not list(shared.iterdir())


@pytest.mark.parametrize("setting", [None, "scheme://bucket/folder"])
def test_without_a_local_folder_of_jaxs_programs_go_to_our_own(shared, setting):
    jax.config.update("jax_compilation_cache_dir", setting)
    assert ProgramCache(jax.devices()[:1])._folder == cache_folder() / "programs"


@pytest.fixture
def builds():
    """Lists the builds of the kernels' library, each of which only copies the one that other tests use."""
    load()
    done, (built,) = [], (cache_folder() / "kernels").glob(f"{library.supported()[0].name}-*.so")
    with mock.patch.object(library, "build", lambda _, output, __: done.append(shutil.copy(built, output))):
        yield done


def test_kernels_that_were_cut_short_are_built_again(builds, tmp_path):
    shutil.copytree(cache_folder() / "kernels", tmp_path, dirs_exist_ok=True)
    for kept in tmp_path.glob("*.so"):
        kept.write_bytes(kept.read_bytes()[:5000])
    assert library._open(tmp_path, library.supported()[0]).spectre_zeros
    assert len(builds) == 1


@pytest.mark.parametrize("expose", [give_away, open_to_all])
def test_kernels_that_another_user_could_have_written_are_built_again(builds, tmp_path, expose):
    for _ in range(2):
        library._open(tmp_path, library.supported()[0])
    assert len(builds) == 1
    expose(*tmp_path.glob("*.so"))
    library._open(tmp_path, library.supported()[0])
    assert len(builds) == 2


def test_kernels_are_built_in_a_temporary_folder_if_the_cache_is_full(builds, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(private_files.tempfile, "mkstemp", full)
    assert library._open(tmp_path, library.supported()[0]).spectre_zeros
    (output,) = builds
    assert not output.is_relative_to(tmp_path)
    assert not list(tmp_path.iterdir())

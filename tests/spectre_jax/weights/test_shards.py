import collections

import safetensors.numpy

from spectre_jax.weights import stored
from tests.support import forward


def test_each_row_is_read_once_however_many_heads_and_devices_cut_it(moe_model, monkeypatch):
    rows, read = collections.Counter(), stored._read

    def counted(snapshot, file, offset, shape, dtype, box):
        rows[offset] += box[0].stop - box[0].start
        return read(snapshot, file, offset, shape, dtype, box)

    monkeypatch.setattr(stored, "_read", counted)
    forward.load(moe_model, tp_size=4, ep_size=2)
    tensors = safetensors.numpy.load_file(f"{moe_model}/model.safetensors")
    assert sorted(rows.values()) == sorted(map(len, tensors.values()))

"""A process reads only its devices' shards of a checkpoint, which equal a whole load's."""

import ctypes
import mmap
from unittest.mock import patch

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from safetensors.numpy import save_file

from jaxmind.checkpoint import converted, loader, own_shards, safetensors_reader
from jaxmind.checkpoint.finding import find_model
from jaxmind.checkpoint.rules import ShardLayouts
from jaxmind.config import EngineConfig
from jaxmind.jobs.convert import convert
from jaxmind.layers.sharding import TP, Placement
from jaxmind.models.decoder import Decoder
from jaxmind.models.families import read_spec
from jaxmind.runtime.devices import own_jax_settings
from tests.support import fp8_checkpoints as fp8
from tests.support import mxfp4, quantized
from tests.support.checkpoints import DEEPSEEK_V3, GPT_OSS, PHI3, QWEN3_5_MOE
from tests.support.processes import results_of
from tests.support.quantized import awq, compressed, gptq, opened

pytestmark = pytest.mark.integration

MOE = {"num_hidden_layers": 1, "num_experts": 3, "num_experts_per_tok": 2}
WIDE = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 2**15,
}


def on_four(order=(0, 1, 2, 3), **options):
    mesh = Mesh(np.array(jax.devices())[list(order)], (TP,))
    return Placement(mesh, np.dtype("float32"), "xla", **options)


def with_stacked_experts(checkpoint, folder):
    checkpoint.copy(folder)
    save_file(jax.device_get(checkpoint.params()), folder / "model.safetensors")
    return folder


def as_converted(source, folder, **options):
    convert(source, folder, EngineConfig(), **options)
    return folder


def own_bytes(folder, settings, placement):
    source, config = find_model(folder, EngineConfig(**settings))
    with own_jax_settings(placement):
        model = loader.load_decoder(source, read_spec(config), placement)
    return [
        (x.shape, x.dtype, shard.index, np.asarray(shard.data).tobytes())
        for x in jax.tree.leaves(model)
        for shard in x.addressable_shards
    ]


def load_both_ways(cases):
    """For each case, whether the loads are equal, and which sharded matrices were read whole."""
    results, load_own_shards = {}, loader.load_own_shards
    for name, (folder, settings, options) in cases.items():
        whole = []

        def noting(checkpoint, model, path, layout, whole=whole):
            is_loaded = load_own_shards(checkpoint, model, path, layout)
            matrix = getattr(model.module(path), "matrix", None)
            if matrix and not is_loaded and matrix.shape != matrix.local_shape:
                whole.append(path.removesuffix(".weight").rpartition(".")[2])
            return is_loaded

        placement = on_four(**options)
        small_pieces = patch.object(own_shards, "_PIECE_SIZE", 2000)
        with patch.object(loader, "load_own_shards", noting), small_pieces:
            found = own_bytes(folder, settings, placement)
        with patch.object(loader, "load_own_shards", return_value=False):
            results[name] = [found == own_bytes(folder, settings, placement), sorted(set(whole))]
    return results


def test_the_shards_equal_those_of_the_whole_load(tiny, tmp_path):
    for_int4 = tiny("qwen3_moe", **quantized.SHAPE | MOE | {"moe_intermediate_size": 96})
    for_fp8 = tiny("qwen3_moe", **fp8.SHAPE | MOE | {"moe_intermediate_size": 384})
    hybrid = tiny(QWEN3_5_MOE[0], **QWEN3_5_MOE[1])
    latent = tiny(DEEPSEEK_V3[0], **DEEPSEEK_V3[1])

    def int4(name, *arguments, **options):
        return quantized.pack_checkpoint(for_int4, tmp_path / name, *arguments, **options).folder

    def floats(name, scheme, **options):
        return fp8.pack_checkpoint(for_fp8, tmp_path / name, fp8.SCHEMES[scheme], **options).folder

    folders = {
        "dense": tiny().folder,
        "fused": tiny(PHI3[0], **PHI3[1]).folder,
        "hybrid": hybrid.folder,
        "transposed": tiny(GPT_OSS[0], **GPT_OSS[1]).folder,
        "stacked": with_stacked_experts(for_int4, tmp_path / "stacked"),
        "awq": int4("awq", awq, 64),
        "gptq": int4("gptq", gptq, 32),
        "compressed": int4("compressed", compressed, -1, symmetric=True),
        "act-order": int4("act-order", gptq, 32, shuffled=True),
        "mixed": int4("mixed", awq, 32, wanted=lambda x: x.endswith(("k_proj", "2.down_proj"))),
        "fp8 blocks": floats("blocks", "block"),
        "fp8 stacked": floats("fp8 stacked", "block", stacked=True),
        "fp8 with a short block": fp8.pack_checkpoint(
            tiny("qwen3", **fp8.SHAPE), tmp_path / "short", fp8.SCHEMES["ue8m0"]
        ).folder,
        "fp8 latents": fp8.pack_checkpoint(
            latent, tmp_path / "latent", fp8.SCHEMES["block"]
        ).folder,
        "fp8 rows": floats("rows", "FP8_DYNAMIC"),
        "mxfp4": mxfp4.pack_checkpoint(for_int4, tmp_path / "mxfp4").folder,
        "converted mxfp4": as_converted(tmp_path / "mxfp4", tmp_path / "c4"),
        "converted": as_converted(hybrid.folder, tmp_path / "c1"),
        "converted int4": as_converted(tmp_path / "awq", tmp_path / "c2"),
        "converted fp8": as_converted(tmp_path / "blocks", tmp_path / "c3"),
    }
    # The second process holds nothing of these MLPs but padding.
    narrow = tiny("qwen3", **quantized.SHAPE | {"intermediate_size": 64, "num_hidden_layers": 1})
    for pack in (awq, gptq, compressed):
        name = f"narrow {pack.__name__}"
        folders[name] = quantized.pack_checkpoint(narrow, tmp_path / name, pack, 32).folder
    folders["narrow fp8"] = fp8.pack_checkpoint(
        narrow, tmp_path / "n8", fp8.SCHEMES["block"]
    ).folder
    folders["narrow converted int4"] = as_converted(tmp_path / "narrow awq", tmp_path / "c5")
    folders["narrow converted fp8"] = as_converted(tmp_path / "n8", tmp_path / "c6")
    cases = {name: (folder, {}, {}) for name, folder in folders.items()}
    cases["quantized at load"] = tiny().folder, {"quantization": "fp8"}, {"order": [3, 0, 2, 1]}
    cases["mxfp4 at load"] = for_int4.folder, {"quantization": "mxfp4"}, {}
    for name in ("dense", "awq", "fp8 blocks"):
        cases[f"{name}, on devices that alternate"] = folders[name], {}, {"order": [2, 0, 3, 1]}
    for name in ("hybrid", "stacked", "awq", "act-order", "fp8 stacked", "mxfp4", "converted int4"):
        cases[f"{name}, whole experts"] = folders[name], {}, {"expert_parallel": True}

    read_whole = {"act-order": ["down", "out"], "act-order, whole experts": ["out"]}
    expected = {name: [True, read_whole.get(name, [])] for name in cases}
    assert results_of(load_both_ways, tmp_path, cases) == [expected] * 2


class Pages:
    """Stands in for the large maps of files with fresh memory, whose pages exist once touched."""

    def __init__(self, map_array):
        self._map_array, self._maps = map_array, []

    def map(self, *arguments):
        array = self._map_array(*arguments)
        if array.nbytes < 2**19:
            return array
        memory = mmap.mmap(-1, array.nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        self._maps.append(np.frombuffer(memory, np.uint8))
        return self._maps[-1].view(array.dtype).reshape(array.shape)

    @property
    def size(self):
        return sum(map(len, self._maps))

    def touched(self):
        total = 0
        for memory in self._maps:
            flags = (ctypes.c_ubyte * (len(memory) // mmap.PAGESIZE))()
            start, length = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory))
            assert ctypes.CDLL(None).mincore(start, length, flags) == 0
            total += sum(flag & 1 for flag in flags) * mmap.PAGESIZE
        return total


@pytest.mark.skipif(not hasattr(mmap, "MADV_NOHUGEPAGE"), reason="counts Linux's pages")
@pytest.mark.parametrize("kind", ["dense", "fp8", "awq", "gptq", "compressed", "converted"])
def test_a_quarter_of_the_devices_touch_a_quarter_of_the_bytes(kind, tiny, tmp_path, monkeypatch):
    source, packs = tiny(**WIDE), {"awq": awq, "gptq": gptq, "compressed": compressed}
    folder = source.folder
    if kind in packs:
        folder = quantized.pack_checkpoint(source, tmp_path, packs[kind], 32).folder
    elif kind == "fp8":
        folder = fp8.pack_checkpoint(source, tmp_path, fp8.SCHEMES["block"]).folder
    elif kind == "converted":
        folder = as_converted(folder, tmp_path / "converted")
    checkpoint, map_array = opened(folder), safetensors_reader.map_array
    model = Decoder(checkpoint.spec, on_four())
    monkeypatch.setattr(safetensors_reader.SafetensorsReader, "read", None)

    for path in ("blocks.0.mlp.gate_up.weight", "blocks.0.mlp.down.weight"):
        pages = Pages(map_array)
        for module in (safetensors_reader, converted):
            monkeypatch.setattr(module, "map_array", pages.map)
        shape, matrix = checkpoint.rules[path].shape, model.module(path).matrix
        part = own_shards.part_of(ShardLayouts(model)[path], shape, matrix, [2])
        weight = checkpoint.read_part(path, part)
        assert weight.dequantize().copy().shape == matrix.local_shape
        assert pages.touched() == pages.size // 4 > 0

"""Chooses the safetensors files of a model, in transformers' order of preference."""

from fnmatch import fnmatch

from jaxmind.checkpoint.siblings import is_weights, refuse_lone_adapter
from jaxmind.checkpoint.source import INDEX, Source
from jaxmind.layers.mtp import MTP
from jaxmind.models.multimodal import is_in_tower, towers
from jaxmind.validation import brief, some

SINGLE = "model.safetensors"
# Tried when there is no usual file name and no index. AutoGPTQ uses the second pattern.
_HUB_PATTERNS = ("model*.safetensors", "gptq_model*.safetensors")


class WeightFiles:
    """The names of the files to read. Those of a hub model may not be downloaded yet."""

    def __init__(self, source: Source) -> None:
        self.index: str | None = None
        self.weight_map: dict[str, str] = {}
        entry = _named_by_config(source) or _usual_entry(source)
        if entry is None:
            self.shards = _unindexed(source)
        elif entry.endswith(".json"):
            self.index, self.weight_map = entry, _weight_map(source, entry)
            self.shards = sorted(set(self.weight_map.values()))
        else:
            self.shards = [entry]
        self.towers = towers(source.read_json("config.json", optional=True))

    def needed_shards(self, *, with_mtp: bool) -> list[str]:
        """Without those that hold only unused towers."""
        if not self.weight_map:
            return self.shards
        unused = [name for name in self.towers if not (with_mtp and name == MTP)]
        places = self.weight_map.items()
        return sorted({file for name, file in places if not is_in_tower(name, unused)})

    @property
    def names(self) -> list[str]:
        return [self.index, *self.shards] if self.index else self.shards


def has_safetensors(source: Source) -> bool:
    return bool(INDEX in source.files or _top_level_safetensors(source) or _named_by_config(source))


def _named_by_config(source: Source) -> str | None:
    name = source.read_json("config.json", optional=True).get("transformers_weights")
    if name is None:
        return None
    is_inside = isinstance(name, str) and not name.startswith("/") and ".." not in name.split("/")
    if not is_inside or not name.endswith((".safetensors", ".safetensors.index.json")):
        raise ValueError(
            f"config.json's transformers_weights={brief(name)} is invalid: name a safetensors "
            "file or index inside the model's folder"
        )
    return name


def _usual_entry(source: Source) -> str | None:
    """`save_pretrained` leaves the other layout's single file or index behind, and
    `from_pretrained` then takes the single file."""
    if INDEX not in source.files:
        return SINGLE if SINGLE in source.files else None
    if SINGLE not in source.files:
        return INDEX
    try:
        shards = set(_weight_map(source, INDEX).values())
    except ValueError:
        return SINGLE
    # A file of that name may also be one of the shards.
    return INDEX if SINGLE in shards and shards <= source.files else SINGLE


def _weight_map(source: Source, index: str) -> dict[str, str]:
    files = source.read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(f"{source.folder / index} needs a weight_map from tensors to files")
    return files


def _unindexed(source: Source) -> list[str]:
    names = _top_level_safetensors(source)
    if source.repo:  # Downloading every candidate could take several times the model's size.
        matches = ([name for name in names if fnmatch(name, x)] for x in _HUB_PATTERNS)
        cached = [name for name in names if (source.folder / name).is_file()]
        names = next(filter(None, matches), cached)
    if names:
        return names
    refuse_lone_adapter(source)
    if others := [name for name in source.files if is_weights(name)]:
        raise ValueError(
            f"{source.name} has no safetensors weights where transformers looks, only "
            f"{some(others)}: give the subfolder that you mean, or save the model again with "
            "transformers' save_pretrained"
        )
    for pattern in _HUB_PATTERNS:  # A repository that could not be listed may still have them.
        source.fetch([pattern])
        if fetched := sorted(path.name for path in source.folder.glob(pattern)):
            return fetched
    raise ValueError(
        f"{source.name} has no safetensors weights; "
        "convert them, or use load_format='dummy' for random ones"
    )


def _top_level_safetensors(source: Source) -> list[str]:
    names = (name for name in source.files if name.endswith(".safetensors") and "/" not in name)
    return sorted(name for name in names if not name.startswith("adapter"))

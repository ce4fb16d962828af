"""Moves an engine between two sets of weights. Even versions have the first."""

import re
from contextlib import contextmanager


class Trainer:
    def __init__(self, llm, model):
        self._llm, self._params = llm, model.weights
        # Int4 layers can neither be updated nor come back from a sleep that frees them.
        self._is_packed = model.case.weights == "int4"
        # Stale KV would show, and so would a stale state.
        changing = "input_layernorm" if self._is_packed else "v_proj|qkv|kv_a_proj"
        name = next(name for name in self._params if re.search(changing, name))
        self._sets = [{name: self._params[name]}, {name: self._params[name][::-1]}]

    def update(self, kv="keep"):
        self._llm.update_weights(self._sets[(self._llm.weight_version + 1) % 2], kv=kv)

    def sleep(self, level):
        level = min(level, 1) if self._is_packed else level
        self._llm.sleep(level)
        if level == 2:
            version = self._llm.weight_version
            self._llm.update_weights(self._params | self._sets[version % 2], version=version)
        self._llm.wake()

    def match(self, version):
        if (self._llm.weight_version - version) % 2:
            self.update()

    @contextmanager
    def router_scaled(self, layer, expert, factor):
        """Meanwhile, that expert's logit is multiplied by `factor`."""
        router = rf"layers\.{layer}\.(mlp\.gate|router\.proj)\.weight"
        [name] = (name for name in self._params if re.search(router, name))
        scaled = self._params[name].copy()
        scaled[expert] *= factor
        self._llm.update_weights({name: scaled}, version=self._llm.weight_version)
        try:
            yield
        finally:
            self._llm.update_weights({name: self._params[name]}, version=self._llm.weight_version)

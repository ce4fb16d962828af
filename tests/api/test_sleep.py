"""Sleep that frees the weights, and the checks on those that come back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.numpy import save_file

from jaxmind import LLM, SamplingParams
from jaxmind.layers.sharding import Placement
from jaxmind.runtime.finite import check_finite
from tests.api.test_live_weights import NORM, PROMPT, QUERY, assert_follows, trained, weights_of
from tests.support.checkpoints import SMALL
from tests.support.compiles import compilations


@pytest.fixture
def own(tiny):
    with LLM.from_params(tiny().config, tiny().params(), **SMALL) as llm:
        yield llm


def arrays_of(llm):
    leaves = jax.tree.leaves(llm._client.cores[0].runner.model)
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]


def test_the_weights_are_freed_and_come_back_in_parts(own, tiny):
    new, old = trained(tiny()), arrays_of(own)
    params, stream = new.params(), own.stream([PROMPT], SamplingParams(0, 9))
    early = next(stream).token_ids
    own.sleep(level=2)
    own.sleep(level=2)
    assert all(array.is_deleted() for array in old) and not arrays_of(own)
    own.update_weights({name: x for name, x in params.items() if name not in (NORM, QUERY)})
    for call in (own.wake, own.fingerprint, lambda: own.wake_up(["kv_cache"])):
        with pytest.raises(RuntimeError, match=f"still lacks {QUERY}, {NORM}: pass them"):
            call()
    with pytest.raises(RuntimeError, match="asleep"):
        own.generate([PROMPT])
    own.update_weights(iter([(NORM, params[NORM]), (QUERY, params[QUERY])]))
    own.wake()
    assert [token for delta in stream for token in delta.token_ids] == new.greedy(PROMPT + early, 8)


def test_vllms_order_of_calls_compiles_nothing(own, tiny):
    assert_follows(own, tiny())
    new, count = trained(tiny()), len(arrays_of(own))
    params = new.params()
    with compilations() as seen:
        own.sleep(level=2)
        own.wake_up(tags=["weights"])
        assert len(arrays_of(own)) == count
        own.update_weights(params)
        own.wake_up(tags=["kv_cache"])
        assert_follows(own, new)
    assert not seen
    with pytest.raises(ValueError, match="tags='kv' is invalid"):
        own.wake_up(["kv"])
    own.sleep(level=2)
    own.close()


def test_weights_without_room_stay_freed(own, tiny, monkeypatch):
    def exhausted(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    own.sleep(level=2)
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="weights"):
        patch.setattr("jaxmind.runtime.live_weights.zeros_like", exhausted)
        own.update_weights(tiny().params())
    assert own.update_weights(tiny().folder) == 1
    own.wake()
    assert_follows(own, tiny())


def test_a_tied_head_may_come_back_before_the_embedding(tiny, caplog):
    tied = tiny(attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    params = tied.params()
    with LLM.from_params(tied.config, params, **SMALL) as llm:
        before = llm.fingerprint()
        llm.sleep(level=2)
        llm.update_weights({"lm_head.weight": params["model.embed_tokens.weight"]})
        llm.update_weights(params)
        assert llm.fingerprint() == before
    assert not caplog.records


def test_weights_that_are_not_finite_change_nothing(own, tiny, tmp_path):
    params, before = trained(tiny()).params(), weights_of(own)
    params[NORM], params[QUERY] = params[NORM].at[3].set(-jnp.inf), params[QUERY] * jnp.nan
    save_file(jax.tree.map(np.asarray, params), tmp_path / "model.safetensors")
    for given in (params, tmp_path):
        with pytest.raises(ValueError, match=f"NaN or infinity in {QUERY}, {NORM}:"):
            own.update_weights(given)
    with pytest.raises(ValueError, match=f"NaN or infinity in {NORM}:"):
        own.update_weights(iter([(NORM, params[NORM])]))
    jax.tree.map(np.testing.assert_array_equal, weights_of(own), before)
    assert own.weight_version == 0
    with pytest.raises(ValueError, match=f"NaN or infinity in {QUERY}"):
        LLM.from_params(tiny().config, params, **SMALL)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("on_devices", [False, True])
def test_one_bad_value_is_found_wherever_it_is(dtype, on_devices):
    sharding = NamedSharding(jax.make_mesh((2,), ("fsdp",)), PartitionSpec("fsdp"))

    def check(index, value):
        tensor = np.linspace(-3, 2, 4096).astype(dtype).reshape(64, 64)
        tensor[index, index] = value
        tensor = jax.device_put(tensor, sharding) if on_devices else tensor.T
        check_finite([("w", tensor)], Placement(sharding.mesh, jnp.dtype("float16"), "xla"))

    for index in (0, 63):
        check(index, -60000)
        for value in (np.nan, -np.nan, np.inf, -np.inf):
            with pytest.raises(ValueError, match="NaN or infinity in w"):
                check(index, value)
    if dtype != np.float16:
        with pytest.raises(ValueError, match="too large for float16 in w"):
            check(9, -70000)

import ml_dtypes
import msgpack
import numpy as np
import pytest

from jaxmind import SamplingParams
from jaxmind.engine.cluster.wire import decode, encode
from jaxmind.sampling_params import submitted
from jaxmind.scheduling.step import PageRun


def test_plain_values_come_back_as_they_were():
    message = [None, 2**70, -1.5, "\ud800 é", b"\0", (1, [2, (3,)]), {4: {"a": True}}]
    assert repr(decode(encode(message))) == repr(message)
    assert repr(decode(encode(run := PageRun(np.int64(1), 0, 2, [5])))) == repr(
        run._replace(slot=1)
    )


def test_arrays_keep_their_type_and_shape():
    for array in (np.arange(6).reshape(2, 3).T, np.ones((0, 2), ml_dtypes.bfloat16)):
        np.testing.assert_array_equal(decode(encode(array)), array, strict=True)


def test_sampling_parameters_can_be_rebuilt():
    def weather():
        """Today's."""

    for fields in (
        {"seed": 2**64 + 1, "logit_bias": {3: 1}, "stop": "x", "allowed_token_ids": range(9)},
        {"tools": [weather], "tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"structured_outputs": {"json": {"type": "object", "required": ["a"]}}},
    ):
        params = submitted(SamplingParams(**fields))
        assert SamplingParams(**decode(encode(vars(params)))) == params


def test_other_types_neither_leave_nor_arrive():
    with pytest.raises(ValueError, match="a builtin_function_or_method cannot be sent"):
        encode(print)
    with pytest.raises(KeyError):
        decode(msgpack.packb(msgpack.ExtType(0, encode(["print", "hello"]))))
    with pytest.raises((TypeError, ValueError)):
        decode(msgpack.packb(msgpack.ExtType(0, encode(["array", "object", [1], bytes(8)]))))

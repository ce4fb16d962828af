import pytest


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        ray = pytest.importorskip("ray")
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER  # It seeks no outward route.
        # Even without the dashboard and usage reports, this process asks clouds for metadata.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        yield ray

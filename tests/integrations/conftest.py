import pytest


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Ray reads this on import. With it off, it keeps to loopback and seeks no outward route.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        ray = pytest.importorskip("ray")
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
        # Even without the dashboard and usage reports, this process asks clouds for metadata.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        yield ray

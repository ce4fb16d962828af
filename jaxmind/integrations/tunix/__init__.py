"""jaxmind as the rollout engine of Tunix: `ClusterConfig(rollout_engine=JaxmindRollout)`."""

from jaxmind.extras import require_extra

require_extra("tunix", "jaxmind.integrations.tunix", "tunix")

from jaxmind.integrations.tunix.adapters import read_adapter  # noqa: E402
from jaxmind.integrations.tunix.families import read_config  # noqa: E402
from jaxmind.integrations.tunix.rollout import JaxmindRollout  # noqa: E402

__all__ = ["JaxmindRollout", "read_adapter", "read_config"]

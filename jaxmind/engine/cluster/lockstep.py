"""A replica that spans processes has one scheduler, in its leader. The others run the same steps.

They read nothing back, and decide nothing, so no clock or thread can make them differ.
"""

from collections.abc import Callable

import numpy as np

from jaxmind.engine.cluster.group import ProcessGroup
from jaxmind.request import Adapter
from jaxmind.runtime.devices import allow_host_transfers
from jaxmind.runtime.runner import InFlight, Runner
from jaxmind.scheduling.step import SchedulerOutput, SharingPlan

_SAME_PLAN = "same"  # Most steps repeat their plan of shared prefixes, and need no new upload.


class StepSender:
    """The leader's side. It refuses a step that would wait for a process that has left."""

    def __init__(self, group: ProcessGroup, replica: int, followers: list[int]) -> None:
        self._group, self._replica, self._followers = group, replica, followers
        self._plan: SharingPlan | None = None

    def execute(self, step: SchedulerOutput) -> None:
        plan = _SAME_PLAN if step.shared and step.shared is self._plan else step.shared
        self._plan, changes = step.shared, step.adapters
        loads = [(place, adapter.key) for place, adapter in changes.loads] if changes else []
        bare = step._replace(shared=None, adapters=changes and changes._replace(loads=[]))
        self._group.send_or_raise(("step", self._replica, bare, plan, loads), self._followers)

    def sample(self, flight: InFlight) -> None:
        assert flight.masks is not None
        masks = flight.masks[flight.step.guided_rows]
        self._group.send_or_raise(("masks", self._replica, masks), self._followers)


class StepFollower:
    def __init__(self, runner: Runner, find_adapter: Callable[[bytes], Adapter]) -> None:
        self._runner, self._find_adapter = runner, find_adapter
        self._plan: SharingPlan | None = None
        self._awaiting_masks: InFlight | None = None

    @allow_host_transfers()
    def execute(
        self, step: SchedulerOutput, plan: SharingPlan | str | None, loads: list[tuple[int, bytes]]
    ) -> None:
        if not isinstance(plan, str):
            self._plan = plan
        if step.adapters:
            step.adapters.loads.extend((place, self._find_adapter(key)) for place, key in loads)
        flight = self._runner.execute(step._replace(shared=self._plan))
        self._awaiting_masks = flight if flight.awaits_sampling else None

    @allow_host_transfers()
    def sample(self, guided_masks: np.ndarray) -> None:
        flight, self._awaiting_masks = self._awaiting_masks, None
        assert flight
        # A new array, since nothing here tells when the devices have read the last one.
        flight.masks = np.zeros_like(self._runner.mask_buffer(flight))
        flight.masks[flight.step.guided_rows] = guided_masks
        self._runner.sample(flight)

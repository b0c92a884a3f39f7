"""A shard's loss and logged values, on their way from its device to the core."""

from .._device.device import Device, PendingValues
from .steps import StepResult

# A shard's samples, what its values are means over, and those values by name.
Report = tuple[int, float, list[tuple[str, float]]]
NO_SAMPLES: Report = (0, 0.0, [])


class ShardValues:
    def __init__(self, result: StepResult, samples: int, device: Device) -> None:
        """Does not wait for the device."""
        named = result.logs if result.loss is None else [("loss", result.loss), *result.logs]
        self.samples, self._count = samples, result.count
        self._names = [name for name, _ in named]
        self._values = PendingValues([value for _, value in named], device)

    def report(self, waits: bool) -> Report:
        """Unless it `waits`, values that are still on a device count as zero."""
        values = self._values.read() if waits else self._values.known
        return self.samples, self._count, list(zip(self._names, values, strict=True))

    def loss(self) -> float:
        return self._values.read()[0] if self._count else 0.0


def reports(shards: list[ShardValues | None], waits: bool) -> list[Report]:
    return [values.report(waits) if values else NO_SAMPLES for values in shards]

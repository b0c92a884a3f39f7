"""One device, and the order of its work."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .._base.containers import map_leaves
from .._base.context import Now


class Device:
    """The same calls for every kind of device. Without streams, each waits for its result."""

    def __init__(self, device: torch.device) -> None:
        self.torch, self.type = device, device.type
        self.is_cpu = device.type == "cpu"
        self._module: Any = None if self.is_cpu else getattr(torch, device.type, None)
        if not self.is_cpu and not hasattr(self._module, "manual_seed"):
            raise ValueError(
                f"the model is on {device}, and there is no torch.{device.type} to train it with\n"
                "hint: import the vendor's package, such as torch_npu, first"
            )
        if device.type == "mps" and torch.__version__ < "2.4":
            raise ValueError(f"training on mps needs torch 2.4 or later, not {torch.__version__}")
        # `torch.mps` has these classes, but not all the calls that order work with them.
        self.has_streams = device.type != "mps" and all(
            hasattr(self._module, name) for name in ["Stream", "Event", "current_stream", "stream"]
        )
        self._side_stream: Any = None

    def model(self) -> str:
        """Its kind, and a GPU's name. Devices that differ in this may round differently."""
        is_named = self.type == "cuda"
        return f"cuda ({self._module.get_device_name(self.torch)})" if is_named else self.type

    def make_current(self) -> None:
        """Makes it this thread's default of its kind."""
        if hasattr(self._module, "set_device"):
            self._module.set_device(self.torch)

    def seed(self, seed: int) -> None:
        """Seeds the CPU's generator and this device's. `torch.manual_seed` would seed all GPUs."""
        torch.default_generator.manual_seed(seed)
        Now.engines_seed = seed
        if not self.is_cpu:
            # The module's own function seeds the current device, which may be another.
            generators = getattr(self._module, "default_generators", None)
            (generators[self.torch.index] if generators else self._module).manual_seed(seed)

    def generator_state(self) -> Tensor | None:
        """That of the device's own generator, if it has one."""
        return None if self.is_cpu else self._module.get_rng_state(self.torch)

    def set_generator_state(self, state: Tensor | None) -> None:
        if state is not None:
            self._module.set_rng_state(state, self.torch)

    def pin(self, value: Any) -> Any:
        """Puts the CPU's tensors in page-locked memory, from which a copy needs no wait."""

        def pin_leaf(leaf: Any, _: str) -> Any:
            if isinstance(leaf, Tensor):
                can_pin = leaf.is_cpu and leaf.layout == torch.strided and not leaf.requires_grad
                # Pinning cannot write to an expanded tensor's overlapping memory.
                source = leaf.contiguous() if can_pin and 0 in leaf.stride() else leaf
                return source.pin_memory() if can_pin else leaf
            return leaf

        return map_leaves(value, pin_leaf) if self.has_streams else value

    def record_event(self) -> Any:
        """Marks the work that this thread has queued so far. Without streams it gives `None`."""
        if not self.has_streams:
            return None
        event = self._module.Event()
        event.record(self._module.current_stream(self.torch))
        return event

    def wait_event(self, event: Any) -> None:
        """Has this thread's later work wait for an event. The CPU goes on."""
        if event is not None:
            self._module.current_stream(self.torch).wait_event(event)

    def current_stream(self) -> Callable[[], AbstractContextManager[Any]]:
        """Gives a way for other threads to queue their work on this thread's stream."""
        if not self.has_streams:
            return nullcontext
        return functools.partial(self._module.stream, self._module.current_stream(self.torch))

    def side_stream(self) -> AbstractContextManager[Any]:
        """Within it, this thread's work runs beside the device's other work."""
        if not self.has_streams:
            return nullcontext()
        if self._side_stream is None:
            # A high priority, so that a collective does not queue behind the backward pass.
            self._side_stream = self._module.Stream(self.torch, priority=-1)
        within: AbstractContextManager[Any] = self._module.stream(self._side_stream)
        return within


class PendingValues:
    """Numbers and one-element tensors, of which those on a device are on their way to the host."""

    def __init__(self, values: list[Tensor | float], device: Device) -> None:
        """Does not wait for a device that has streams."""
        self.known = [0.0] * len(values)
        """The values so far. Those that are still on the device count as zero."""
        on_device: dict[torch.dtype, dict[int, Tensor]] = {}
        for index, value in enumerate(values):
            if isinstance(value, Tensor) and device.has_streams and value.device == device.torch:
                on_device.setdefault(value.dtype, {})[index] = value.detach().reshape(())
            else:
                self.known[index] = float(value.item()) if isinstance(value, Tensor) else value
        self._copies = []
        for dtype, tensors in on_device.items():
            on_host = torch.empty(len(tensors), dtype=dtype, device="cpu", pin_memory=True)
            on_host.copy_(torch.stack(list(tensors.values())), non_blocking=True)
            self._copies.append((list(tensors), on_host))
        self._arrived = device.record_event() if on_device else None

    def read(self) -> list[float]:
        """Waits for the work that came before these values, and for none that came later."""
        if self._arrived is not None:
            self._arrived.synchronize()
            for indices, on_host in self._copies:
                for index, value in zip(indices, on_host.tolist(), strict=True):
                    self.known[index] = float(value)
            self._arrived = None
        return self.known

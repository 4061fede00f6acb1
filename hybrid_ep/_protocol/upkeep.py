"""A buffer's calls that move no tokens. Each first waits for the device."""

from __future__ import annotations

from dataclasses import astuple

from .._core.config import is_capturing
from .._core.counters import COUNTERS_OFFSET, Counters
from .._core.errors import HybridEPError
from .._stats import Report, Stats, read_stats
from .exchange import Exchange


class Upkeep:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._gate = exchange.gate
        self._windows = exchange.backend.windows
        self._at_reset = Counters()

    def check(self) -> None:
        with self._gate.lock:
            self._settle("check")
            self._exchange.backend.misrouting.raise_once(self._exchange.settings)

    def suspend(self) -> None:
        exchange, gate = self._exchange, self._gate
        with gate.lock:
            gate.raise_if_broken()
            if gate.suspended:
                return
            self._settle("suspend")
            with gate.meeting("suspend"):
                # Once all are here, no peer's signal is still on its way to this window.
                held = exchange.rendezvous.gather(exchange.backend.must_stay_mapped(), "suspend")
                gate.suspended = True
                if exchange.input:
                    exchange.input.take_back(())
                self._windows.suspend(exchange.settings.position, keep_first=any(held))
                # Memory is free only when the last rank has let go of it.
                exchange.rendezvous.linger()

    def resume(self) -> None:
        gate = self._gate
        with gate.lock:
            gate.raise_if_broken()
            if gate.suspended:
                self._refuse_capture("resume")
                with gate.meeting("resume"):
                    self._windows.resume(self._exchange.rendezvous)
                    self._exchange.rendezvous.linger()
                gate.suspended = False

    def stats(self) -> Stats:
        return read_stats(self._read_counters().since(self._at_reset), self._exchange.settings)

    def reset_stats(self) -> None:
        self._gate.raise_if_unusable()
        self._at_reset = self._read_counters()

    def report(self) -> Report:
        with self._gate.lock:
            self._settle("report")
            own = astuple(self.stats())
            with self._gate.meeting("report"):
                group = self._exchange.rendezvous.gather(own, "report")
                self._exchange.rendezvous.linger()
        return Report([Stats(*theirs) for theirs in group])

    def _read_counters(self) -> Counters:
        with self._gate.lock:
            if self._gate.closed:
                raise HybridEPError(self._gate.closed)
            self._drain("stats")
            control = self._windows.read_control(self._exchange.settings.position)
        counters = Counters.from_buffer_copy(control, COUNTERS_OFFSET)
        counters.calls -= self._exchange.repeated_plans
        return counters

    def _settle(self, name: str) -> None:
        self._gate.raise_if_unusable()
        self._drain(name)
        self._gate.raise_if_unusable()

    def _drain(self, name: str) -> None:
        self._refuse_capture(name)
        # What fills an input tensor passes no event of ours.
        self._exchange.backend.drain(whole_device=name == "suspend" and bool(self._exchange.input))

    def _refuse_capture(self, name: str) -> None:
        if is_capturing(self._exchange.settings.device):
            raise HybridEPError(
                f"{name}() needs the host, so it cannot be captured in a CUDA graph."
            )

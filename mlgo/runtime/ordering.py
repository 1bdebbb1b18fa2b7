"""The order of work on arrays that several queues use. On one queue, the queue itself keeps the order.

pyopencl gives an array a list of `events`, which its views share and which any reader waits for. That leaves
three gaps, which a `_History` of each buffer fills:

- A read is in no list, so a write must wait for the queues that have read the buffer.
- A bound call makes no event, so one is made when it is first asked for.
- A pool would reuse a dropped product while another queue has yet to read it.

No function here may be called with a queue's lock held, since it may take another's.
"""

import threading
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple, Self

import pyopencl as cl
from pyopencl.array import Array

_COMPLETE = cl.command_execution_status.COMPLETE
_locks: dict[int, threading.Lock] = {}
_making_history = threading.Lock()


def lock_of(queue: cl.CommandQueue) -> threading.Lock:
    """The lock to hold while using a queue. NVIDIA's driver can crash if threads mix their calls on one."""
    return _locks.setdefault(queue.int_ptr, threading.Lock())


def in_order(queue: cl.CommandQueue) -> bool:
    return not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE


class Origin(NamedTuple):
    """What a new product has for its `mlgo_history`. A stream's products share one, to spare each call."""

    queues: Set[cl.CommandQueue] = frozenset()
    leave_pool: Callable[[], None] | None = None  # to call if it is ever used on another queue


_UNUSED = Origin()


class _History:
    """Where a buffer has been used. It is the `mlgo_history` of the buffer, which views share."""

    moved_to: frozenset[cl.CommandQueue] = frozenset()  # on which the caller may use it at any time
    bound_on: cl.CommandQueue | None = None  # the queue of a bound call's write that has no event yet
    marker: cl.Event | None = None  # the event made for the last such write

    def __init__(self, origin: Origin) -> None:
        self.queues = set(origin.queues)  # that may have used it since our last write, or made that write
        self.leave_pool = origin.leave_pool

    def use_on(self, queue: cl.CommandQueue | None) -> None:
        """Note a use on `queue`, or with None, on one that we cannot know."""
        if queue not in self.queues:
            if leave_pool := self.leave_pool:
                leave_pool()
                self.leave_pool = None
            if queue:
                self.queues.add(queue)

    def mark(self, events: list[cl.Event]) -> None:
        """Add to `events` the one that a bound call did not make."""
        if queue := self.bound_on:
            self.marker, self.bound_on = _marker(queue), None
        if self.marker and self.marker not in events:  # arrays made over one buffer each have their own list
            events[:] = [*_unfinished(events), self.marker]

    def written_on(self, queue: cl.CommandQueue) -> None:
        self.queues = {queue, *self.moved_to}


class Product(Array):
    """An array that mlgo writes. It tells its buffer's history of the queues that the caller takes it to."""

    @property
    def events(self) -> list[cl.Event]:
        events = _events(self)
        if self.size:
            _history(self).mark(events)
        return events

    @events.setter
    def events(self, events: list[cl.Event]) -> None:
        vars(self)["events"] = events

    def with_queue(self, queue: cl.CommandQueue | None) -> Self:
        self._move_to(queue)
        return super().with_queue(queue)  # type: ignore[no-any-return]

    def copy(self, *arguments: Any, **keywords: Any) -> Self:
        copy: Self = super().copy(*arguments, **keywords)
        self._move_to(copy.queue or self.queue)
        return copy

    def add_event(self, evt: cl.Event) -> None:
        """pyopencl's other methods that take a queue, such as `get_async` and `fill`, all end here."""
        self._move_to(evt.command_queue)
        super().add_event(evt)

    def _move_to(self, queue: cl.CommandQueue | None) -> None:
        if self.size and queue != self.queue:
            history = _history(self)
            history.moved_to |= {known for known in (self.queue, queue) if known}
            history.use_on(self.queue)
            history.use_on(queue)


def before(
    queue: cl.CommandQueue, inputs: Sequence[object], out: object = None
) -> tuple[list[cl.Event], set[cl.CommandQueue]]:
    """Note that work on `queue` will read `inputs` and write `out`, of which only pyopencl arrays count.

    Returns the events to wait for, and the other queues that the arrays belong to, which `after` needs.
    """
    events: list[cl.Event] = []
    homes: set[cl.CommandQueue] = set()
    alone = {queue}
    for array in (*inputs, out):
        if isinstance(array, Array) and array.size:
            if getattr(array.base_data, "mlgo_history", _UNUSED).queues != alone:
                history = _history(array)
                history.use_on(queue)
                if history.bound_on != queue:
                    history.mark(_events(array))
                if array is out:
                    events += map(_marker, history.queues - alone)
                _flush(_events(array), queue)
            events += array.__dict__["events"]  # `_events` and `_history` are inlined, for speed
            if array.queue is not queue and array.queue and array.queue != queue:
                homes.add(array.queue)
    if homes:
        events += map(_marker, homes)
    return events, homes


def after(queue: cl.CommandQueue, event: cl.Event, out: object, homes: set[cl.CommandQueue]) -> None:
    """Make later work on `out` and on `homes` follow `event`, which ends the work that `before` noted."""
    if isinstance(out, Array):
        _make_product(out)
        _events(out)[:] = [event]  # which followed the others
        if len(getattr(out.base_data, "mlgo_history", _UNUSED).queues) > 1:
            _history(out).written_on(queue)
    for home in homes:
        _flush([event], home)
        with lock_of(home):
            cl.enqueue_barrier(home, [event])


class Repeated:
    """`before` and `after` for a bound call. They make no event while no other queue uses its arrays."""

    def __init__(self, queue: cl.CommandQueue, inputs: Sequence[object], out: Array) -> None:
        _make_product(out)
        self._queue, self._alone, self._inputs, self._out = queue, {queue}, inputs, out
        # An empty product reads and writes nothing.
        arrays = [array for array in (*inputs, out) if isinstance(array, Array) and array.size and out.size]
        self._written = _history(out) if out.size else _History(_UNUSED)
        self._homes = {array.queue for array in arrays if array.queue} - self._alone
        # Each array's history and events, and the events that the last call found.
        self._watched = [(_history(array), _events(array), list[cl.Event]()) for array in arrays]

    def before(self) -> None:
        for history, events, seen in self._watched:
            if history.queues != self._alone or events != seen or self._homes:
                self._wait()
                return

    def after(self) -> None:
        if self._homes:
            after(self._queue, _marker(self._queue), self._out, self._homes)
        else:
            self._written.bound_on = self._queue

    def _wait(self) -> None:
        for _, events, seen in self._watched:
            seen[:] = events
        pending, _ = before(self._queue, self._inputs, self._out)
        if elsewhere := [event for event in _unfinished(pending) if event.command_queue != self._queue]:
            with lock_of(self._queue):
                cl.enqueue_barrier(self._queue, elsewhere)
        self._written.written_on(self._queue)


def _make_product(out: Array) -> None:
    """Have the caller's own `out` tell us where it goes. It is changed in place, since it is returned."""
    if type(out) is Array:
        out.__class__ = Product


def _history(array: Array) -> _History:
    buffer: Any = array.base_data
    with _making_history:
        if isinstance(found := getattr(buffer, "mlgo_history", _UNUSED), Origin):
            buffer.mlgo_history = _History(found)
    return buffer.mlgo_history  # type: ignore[no-any-return]


def _events(array: Array) -> list[cl.Event]:
    """An array's events as they stand, with none made for a bound call."""
    return array.__dict__["events"]  # type: ignore[no-any-return]


def _unfinished(events: list[cl.Event]) -> list[cl.Event]:
    return [event for event in events if event.command_execution_status != _COMPLETE]


def _flush(events: list[cl.Event], waiter: cl.CommandQueue) -> None:
    """Flush the other queues of some events, as OpenCL requires before `waiter` may wait for them."""
    for event in _unfinished(events):
        if (queue := event.command_queue) and queue != waiter:
            with lock_of(queue):
                queue.flush()


def _marker(queue: cl.CommandQueue) -> cl.Event:
    """An event that follows all the work on `queue` so far, and that another queue may wait for."""
    with lock_of(queue):
        marker = cl.enqueue_marker(queue)
        queue.flush()
    return marker

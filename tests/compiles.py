"""Counting compilations."""

from contextlib import contextmanager

import jax


@contextmanager
def count_compiles():
    """A list that gains an entry for each program compiled inside the block."""
    compiles = []

    def record_compile(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiles.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_compile)
    try:
        yield compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compile)

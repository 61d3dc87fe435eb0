"""Explaining the end of a helper process."""

import signal


def how_it_ended(status: int, errors: str) -> str:
    """A sentence without its subject."""
    if status < 0:
        return f"crashed with {signal.Signals(-status).name}. Check that memory has not run out."
    reason = (errors.strip().splitlines() or [f"exit status {status}"])[-1]
    return f"failed: {reason.rstrip('.')}."

"""Makes requests to the Hugging Face Hub wait while it is busy, so that it only delays a run.

This works on the HTTP client that transformers and datasets share. Above it, they would wait without
a bound on some routes, not at all on others, and take a busy Hub for a missing file on a few.
"""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

from htctune.errors import HubIsBusy, fetching, kinds_of
from htctune.log import duration, log

# The longest wait for one request, in seconds.
MAX_WAIT = 900  # three of the Hub's rate-limit windows
MAX_UNANNOUNCED_WAIT = 120  # if the Hub does not say when to come back
MAX_CONNECTION_WAIT = 10  # the slot may have no internet, and another may
MAX_SILENCE = 60

BUSY = (408, 429, 500, 502, 503, 504)


@contextmanager
def downloading(subject: str) -> Iterator[None]:
    """Waits for a busy Hub inside the block, and names the subject if that fails."""
    be_patient()
    with fetching(subject):
        yield


def be_patient(max_wait: float | None = None) -> None:
    """Makes this process's requests wait. Without `max_wait`, a limit that an earlier call has set stays."""
    from huggingface_hub import constants, set_client_factory
    from huggingface_hub.utils import _http

    # Xet, the Hub's other way to send files, has a client of its own that ignores Retry-After.
    constants.HF_HUB_DISABLE_XET = True
    # The library makes a new client after each failed connection. Its factory may be the user's, for a proxy.
    make_client = _http._GLOBAL_CLIENT_FACTORY
    if getattr(make_client, "func", None) is not _patient_client:
        set_client_factory(partial(_patient_client, make_client, max_wait or MAX_WAIT))
    elif max_wait and isinstance(make_client, partial):
        set_client_factory(partial(_patient_client, make_client.args[0], max_wait))


def _patient_client(make_client: Callable[[], Any], max_wait: float) -> Any:
    client = make_client()
    client.send = partial(_send, client, max_wait)
    return client


def _send(client: Any, max_wait: float, request: Any, **options: Any) -> Any:
    send = partial(type(client).send, client, request, **options)
    if request.method not in ("GET", "HEAD") and "/paths-info/" not in request.url.path:
        return send()  # an upload cannot simply be sent twice
    timeouts = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {phase: seconds or MAX_SILENCE for phase, seconds in timeouts.items()}

    began = time.monotonic()
    for attempt in itertools.count():
        pause = min(2**attempt, 30)
        try:
            response = send()
        except Exception as error:
            if "TransportError" not in kinds_of(error) or _would_pass(began, pause, min(MAX_CONNECTION_WAIT, max_wait)):
                raise  # the library may still find the file in its cache
            _wait(pause, "cannot be reached")
            continue
        if response.status_code not in BUSY:
            return response
        response.close()
        asked = _seconds_asked(response)
        pause = pause if asked is None else max(asked, 1)
        if _would_pass(began, pause, min(MAX_UNANNOUNCED_WAIT, max_wait) if asked is None else max_wait):
            raise HubIsBusy(response.status_code)
        _wait(pause, "has reached its rate limit" if response.status_code == 429 else "is down")


def _seconds_asked(response: Any) -> float | None:
    """Returns how many seconds the Hub asks to wait, if it says so."""
    from huggingface_hub.utils import parse_ratelimit_headers

    retry_after = response.headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    rate_limit = parse_ratelimit_headers(response.headers)
    return rate_limit.reset_in_seconds if rate_limit and not rate_limit.remaining else None


def _would_pass(began: float, pause: float, bound: float) -> bool:
    return time.monotonic() - began + pause > bound


def _wait(seconds: float, reason: str) -> None:
    log.warning(f"The Hub {reason}. Trying again in {duration(seconds)}.")
    # The jobs of a sweep should not all return at once. This generator leaves the run's seeded one alone.
    time.sleep(seconds * random.SystemRandom().uniform(1, 1.1))

"""The secret that the replicas and the lighthouse of one elastic job share."""

from __future__ import annotations

import hmac
import os
import secrets
from collections.abc import Mapping

from metaopt.errors import ClusterError

VARIABLE = "METAOPT_JOB_KEY"
PYTHON_FOR_A_KEY = "import secrets; print(secrets.token_hex(32))"


class JobKey:
    """It signs messages, and its `repr` does not show it."""

    def __init__(self, text: str) -> None:
        self._secret = os.fsencode(text)

    def sign(self, *parts: str) -> str:
        return hmac.new(self._secret, ascii(parts).encode(), "sha256").hexdigest()

    def has_signed(self, signature: object, *parts: str) -> bool:
        return hmac.compare_digest(ascii(signature), ascii(self.sign(*parts)))


def new_key() -> str:
    return secrets.token_hex(32)


def key_in(environment: Mapping[str, str]) -> str:
    if not (text := environment.get(VARIABLE, "").strip()):
        raise ClusterError(
            f"{VARIABLE} is not set. The lighthouse and all replicas of an elastic job need the "
            f"same key, which no other job has. To make one: python -c '{PYTHON_FOR_A_KEY}'"
        )
    if not text.isprintable():
        raise ClusterError(f"{VARIABLE} must be one line of printable text.")
    return text

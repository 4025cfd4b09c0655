"""A rank's state on its way to a replica that is behind: JSON, and the bytes of its tensors."""

from __future__ import annotations

import json
from typing import Any

import torch

from metaopt.comm.codec import decode, encode
from metaopt.comm.layout import flat_view
from metaopt.elastic.transport import Server, memory_of

_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def offer_state(server: Server, state: Any) -> None:
    """It takes a copy, so training can go on."""
    copies: list[torch.Tensor] = []

    def put(tensor: torch.Tensor) -> list[Any]:
        copies.append(copy := tensor.detach().to("cpu", copy=True))
        return [str(copy.dtype), copy.shape, copy.stride()]

    text = json.dumps(encode(state, put, "the replica's state"))
    server.offer("tensors", [memory_of(flat_view(copy)) for copy in copies])
    server.offer("state", [memoryview(text.encode())])


def fetch_state(server: Server, address: str, exchange: str, patience: float) -> Any:
    with server.get(address, f"{exchange}/state", patience) as response:
        content = json.loads(response.read())
    tensors: list[torch.Tensor] = []

    def make_room(record: list[Any]) -> torch.Tensor:
        dtype, shape, strides = record
        tensors.append(torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device="cpu"))
        return tensors[-1]

    state = decode(content, make_room)
    room = [memory_of(flat_view(tensor)) for tensor in tensors]
    server.fetch(address, f"{exchange}/tensors", room, patience)
    return state

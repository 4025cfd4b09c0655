"""For the oracle: meetings a fragment at a time, and changes in few bits, one block at a time."""

import re

import torch

SIZES = torch.tensor([0, *(2.0**-k for k in range(7))], dtype=torch.float64)


def rounded(change, comm_dtype):
    if comm_dtype not in ("int8", "int4"):
        return change.to(getattr(torch, comm_dtype)).to(change.dtype)
    blocks = []
    for block in change.flatten().split(256):
        scale = block.abs().max().float().to(block.dtype)
        shares = (block / scale).nan_to_num().clamp(-1, 1)
        if comm_dtype == "int8":
            blocks.append((127 * shares).round() / 127 * scale)
        else:
            nearest = (shares.abs()[:, None] - SIZES).abs().argmin(1)
            blocks.append(SIZES[nearest].to(block.dtype) * shares.sign() * scale)
    return torch.cat(blocks).view(change.shape)


def block_numbers(names):
    """The models of the tests number their blocks in their parameters' names."""
    found = [re.match(r"(?:model\.layers\.|blocks\.)?(\d+)\.", name) for name in names]
    numbers = sorted({int(each[1]) for each in found if each})
    return [numbers.index(int(each[1])) if each else 0 for each in found]


class Stream:
    def __init__(self, oracle, config):
        self.oracle, self.config = oracle, {"fragments": 1, "delay": 0, "local_share": 0} | config
        self.in_flight, self.remainders, self.moved = {}, {}, set()

    def tensors(self):
        """Each parameter's index, its fragment, and its copies."""
        replicas = self.oracle.replicas
        blocks = block_numbers([replicas[0].names[p] for p in replicas[0].parameters()])
        copies = zip(*(replica.parameters() for replica in replicas), strict=True)
        for index, (block, each) in enumerate(zip(blocks, copies, strict=True)):
            yield index, block % self.config["fragments"], each

    def after_window(self, is_due):
        n, count = self.oracle.windows, self.config["fragments"]
        for index, fragment, copies in self.tensors():
            self.moved.add(index)
            if count > 1:
                since = n - fragment * self.config["inner_steps"] // count
                is_due = since > 0 and since % self.config["inner_steps"] == 0
            if is_due:
                self.send(index, copies, n + self.config["delay"])
            if self.in_flight.get(index, [None])[0] == n:
                self.apply(index, copies, self.config["local_share"])

    def synchronize(self):
        for index, _, copies in self.tensors():
            if index in self.in_flight:
                self.apply(index, copies, self.config["local_share"])
            if index in self.moved:
                self.send(index, copies, None)
                self.apply(index, copies, 0)

    def send(self, index, copies, due):
        changes = [self.oracle.anchors[index] - w.detach() for w in copies]
        for number, change in enumerate(changes) if self.config["comm_dtype"] else ():
            change += self.remainders.get((index, number), 0)
            changes[number] = rounded(change, self.config["comm_dtype"])
            self.remainders[index, number] = change - changes[number]
        self.in_flight[index] = due, sum(changes) / len(changes)

    def apply(self, index, copies, share):
        anchors = self.oracle.anchors
        anchors[index] = anchors[index] - self.oracle.outer_step(
            index, self.in_flight.pop(index)[1]
        )
        for w in copies:
            w.data.copy_(share * w.data + (1 - share) * anchors[index])
        if not share:
            self.moved.discard(index)

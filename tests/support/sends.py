"""For tests that change how a group sends."""

from unittest import mock

from metaopt.comm.group import Group, Transfer


def all_sends_through(**methods):
    """Inside, `Group` has these methods, and a single send or receive is an `exchange` too."""

    def start_send(group, tensor, peer):
        group.exchange([(tensor, peer)], [])
        return Transfer()

    def start_receive(group, tensor, peer):
        group.exchange([], [(tensor, peer)])
        return Transfer()

    return mock.patch.multiple(Group, start_send=start_send, start_receive=start_receive, **methods)

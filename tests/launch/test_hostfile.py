import pytest
from hypothesis import given
from hypothesis import strategies as st

from metaopt import ClusterError
from metaopt.launch.hostfile import MAX_BYTES, Host, read_hostfile


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("hostfile") / "hosts"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_hostfile(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "a slots=2\nb.lan slots=3\n",
        "a slots=2 max_slots=8\nb.lan max-slots=3",
        "a:2\nb.lan:3 binding=user:0,2 ifhn=b-fast\n",
        "a\nb.lan\na\nb.lan\nB.LAN\n",
        "\ufeff# rack 1\r\n\r\n  a\tSLOTS = 2  # fast\r\n#c slots=9\r\nb.lan\xa0slots=3\r\n",
        "a:2\rb.lan:3\r",
        "a:2\nb.lan:3\n".encode("utf-16"),
        "a:2 # café\nb.lan:3\n".encode("cp1252"),
    ],
)
def test_every_form_reads_the_same(read, content):
    assert read(content) == [Host("a", 2), Host("b.lan", 3)]


def test_users_and_addresses(read):
    hosts = read("me@a\nb:2 user=me\n192.0.2.1:4\n[2001:db8::1]:2\n2001:db8::2 slots=3")
    assert [(host.login, host.slots) for host in hosts] == [
        *[("me@a", None), ("me@b", 2), ("192.0.2.1", 4), ("2001:db8::1", 2), ("2001:db8::2", 3)]
    ]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("b slots=two", "slots must be a whole number"),
        ("b:0", "slots must be a whole number"),
        ("b:", "slots must be a whole number"),
        ("b slots=" + "9" * 5000, "slots must be a whole number"),
        ("b:2 slots=2", "slots is given twice"),
        ("b slot=2", "'slot=2' is not a setting"),
        ("b 2", "'2' is not a setting"),
        ("b,c", "'b,c' is not a host"),
        ("slots=2", "'slots=2' is not a host"),
        ("-v", "'-v' is not a host"),
        ("b user=-v", "'-v@b' is not a host"),
        ("$(id)", "is not a host"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_line_is_named(read, line, problem):
    with pytest.raises(ClusterError, match=f"hosts:3: .*{problem}"):
        read(f"a\r\n\r\n{line}\r\n")


def test_files_that_are_no_hostfile(read, tmp_path):
    with pytest.raises(ClusterError, match="names no host"):
        read("# nothing\n")
    with pytest.raises(ClusterError, match="larger than the limit"):
        read(b"a\n" * MAX_BYTES)
    with pytest.raises(ClusterError, match="can't be read"):
        read_hostfile(tmp_path)


@given(st.lists(st.sampled_from([*"a1:=@#[]-% \n\r\0é", "slots", "user", "::"])).map("".join))
def test_any_text_gives_plain_hosts_or_an_error(read, text):
    try:
        hosts = read(text)
    except ClusterError:
        return
    for host in hosts:
        assert host.login[0] != "-"
        assert all(c.isascii() and (c.isalnum() or c in "@:-") for c in host.login)

"""What crosses between the learner and a worker arrives whole, and as the receiver's own."""

import contextlib
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gymwire.workers.hosts.channel import SocketChannel, unwrap, wrap

LAYOUTS = [np.asarray, np.transpose, lambda array: array[:, ::2]]
ARRAYS = st.tuples(st.sampled_from([0, 1, 90, 3000]), st.sampled_from(["u1", "f4", "f8"]), st.sampled_from(LAYOUTS))


@contextlib.contextmanager
def two_ends(stall_s=30):
    near, far = socket.socketpair()
    with near, far:
        yield SocketChannel(near, stall_s), SocketChannel(far, stall_s), far


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(ARRAYS, max_size=4), st.booleans())
def test_arrays_of_any_size_and_layout_arrive_whole_and_writable(kinds, is_plain):
    rng = np.random.default_rng(0)
    sent = [layout(rng.integers(256, size=(rows, 400)).astype(dtype)) for rows, dtype, layout in kinds]
    with two_ends() as (near, far, _), ThreadPoolExecutor(1) as sender:
        sender.submit(lambda: [far.send(label, wrap(sent, is_plain, apart=True)) for label in range(2)])
        for expected in range(2):
            assert near.wait(30)
            label, parcel = near.receive()
            assert label == expected
            for ours, theirs in zip(unwrap(parcel), sent, strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)
                assert ours.flags.writeable and not np.shares_memory(ours, theirs)


@pytest.mark.parametrize("ends", [False, True])
def test_a_message_that_stalls_or_breaks_off_is_an_error(ends):
    with two_ends(stall_s=0.05) as (near, _, raw):
        assert not near.wait(0.01)
        raw.sendall(b"\x10\0\0")
        if ends:
            raw.close()
        with pytest.raises(ConnectionError if ends else TimeoutError):
            near.receive()


def test_a_line_that_is_interrupted_in_mid_message_is_not_read_again(request):
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    with two_ends() as (near, _, raw):
        raw.sendall(b"\x10\0\0")
        interrupt = threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
        with pytest.raises(KeyboardInterrupt):
            interrupt.start()
            near.receive()
        assert near.wait(0)
        with pytest.raises(OSError, match="Bad file descriptor"):
            near.receive()

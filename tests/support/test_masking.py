from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.support.masking import MASK, StreamMask


@given(st.lists(st.sampled_from([b"s3cret-token", b"s3c", b" ", b"token"])).map(b"".join), st.integers(1, 9))
def test_a_secret_is_masked_however_the_stream_is_cut(data, step):
    mask = StreamMask(["s3cret-token"])
    shown = b"".join(mask.feed(data[start : start + step]) for start in range(0, len(data), step))
    assert shown + mask.flush() == data.replace(b"s3cret-token", MASK.encode())

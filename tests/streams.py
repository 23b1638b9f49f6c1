from ctxboxd.digest.stream import BLOCK_BYTES, Stream, to_blocks


def stream_of(name, data):
    def blocks():
        return to_blocks(data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))

    ends_line = data.endswith(b"\n")
    return Stream(name, blocks, len(data), data.count(b"\n") + (bool(data) and not ends_line), ends_line)

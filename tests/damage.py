"""Ways in which a file's bytes get damaged."""

from hypothesis import strategies as st


@st.composite
def damaged(draw, whole):
    """`whole` cut short, or with bytes changed, lost or added. Its two ends, where headers lie, get more."""
    size = len(whole)
    at = draw(st.integers(0, size - 1) | st.integers(0, 300) | st.integers(size - 600, size - 1))
    noise = draw(st.binary(min_size=1, max_size=8))
    flipped = bytes([whole[at] ^ 1 << draw(st.integers(0, 7))])
    head, tail = whole[:at], whole[at:]
    options = (
        head + flipped + tail[1:],
        head + noise + tail[len(noise) :],
        head + noise + tail,
        head + tail[1:],
        head,
    )
    return options[draw(st.integers(0, len(options) - 1))]
